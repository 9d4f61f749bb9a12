//! The symbolized samples of one run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Text;

/// A function as its labels name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Function {
    pub name: Text,
    pub module: Text,
}

impl Function {
    pub const UNKNOWN: &str = "[unknown]";
    pub const OTHER: &str = "[other]";
}

/// A place in the source. Inlining gives one address several, the innermost first.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Line {
    pub function: Option<Text>,
    pub file: Option<Text>,
    pub line: Option<u32>,
}

/// One distinct code address.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// An index into [`Profile::functions`].
    pub function: u32,
    /// As the file's own tables spell it. For the kernel, the offset in the function, which hides the kernel's layout.
    pub address: u64,
    pub offset: Option<u64>,
    pub mangled: Option<Text>,
    pub path: Option<Text>,
    pub build_id: Option<Text>,
    pub first_line: Option<u32>,
    pub lines: Vec<Line>,
    pub instruction: Option<Text>,
}

/// The samples that share a cgroup and a stack.
#[derive(Clone, Debug)]
pub struct Row {
    /// The cgroup that the task was in, if known.
    pub cgroup: Option<Text>,
    /// Indexes into [`Profile::frames`], the innermost first. Never empty.
    pub stack: Arc<[u32]>,
    /// The frame whose function the samples count for: the innermost, or for a blocked thread the kernel's caller.
    pub own: u32,
    pub samples: u64,
    pub weight: u64,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub session: Text,
    /// The name and the unit of [`Row::weight`].
    pub weight: (&'static str, &'static str),
    pub start: SystemTime,
    pub duration: Duration,
    pub functions: Vec<Function>,
    pub frames: Vec<Frame>,
    pub rows: Vec<Row>,
}

impl Profile {
    /// The rows of a cgroup and its descendants. `/` is all of them.
    pub fn rows_of<'a>(&'a self, cgroup: &'a str) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().filter(move |row| {
            let rest = row
                .cgroup
                .as_deref()
                .and_then(|path| path.strip_prefix(cgroup));
            cgroup == "/" || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    }

    /// The share of the samples that got a function name. `None` if there are none.
    pub fn named_ratio(&self) -> Option<f64> {
        let samples = |all: bool| {
            self.rows
                .iter()
                .filter(|row| all || self.frames[row.own as usize].mangled.is_some())
                .map(|row| row.samples as f64)
                .sum::<f64>()
        };
        Some(samples(false) / samples(true)).filter(|ratio| ratio.is_finite())
    }

    pub fn function(&self, frame: u32) -> &Function {
        &self.functions[self.frames[frame as usize].function as usize]
    }
}

/// The samples of one instruction at one offset of a cache line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineUse {
    pub offset: u8,
    pub function: Function,
    /// The instruction's offset in its function, or without one, its address in the file.
    pub code: u64,
    pub store: bool,
    pub samples: u64,
    pub contended: u64,
}

/// A cache line that was found modified in another core's cache.
#[derive(Clone, Debug)]
pub struct ContendedLine {
    /// The process whose virtual address it is. `None` for a physical one.
    pub pid: Option<super::Pid>,
    pub address: u64,
    pub contended: u64,
    pub uses: Vec<LineUse>,
}

impl ContendedLine {
    /// Adds it to a list, in which another event may have the same line.
    pub fn join(self, lines: &mut Vec<Self>) {
        match lines
            .iter_mut()
            .find(|line| (line.pid, line.address) == (self.pid, self.address))
        {
            Some(line) => {
                line.contended += self.contended;
                line.uses.extend(self.uses);
                line.uses.sort();
            }
            None => lines.push(self),
        }
    }
}
