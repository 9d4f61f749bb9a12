//! The symbolized samples of one run, or of a window of runs.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    BlockReason, ContendedLine, Contention, Detail, FinishedRun, FrameTable, Pid, SAMPLES,
    SparseWaits, Text,
};

/// A function as its labels name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Function {
    pub name: Text,
    pub module: Text,
}

impl Function {
    pub const UNKNOWN: &str = "[unknown]";
    pub const OTHER: &str = "[other]";
    /// CPU time that no run can vouch for.
    pub const UNSAMPLED: &str = "[unsampled]";
    /// It stands where a stack's outer frames are missing.
    pub const TRUNCATED: &str = "[truncated]";

    /// One of the names in brackets, which is its module's name too.
    pub fn placeholder(name: &str) -> Self {
        Self {
            name: name.into(),
            module: name.into(),
        }
    }
}

/// A thread, as it was when it was sampled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Thread {
    pub pid: Pid,
    /// When its process started, in ticks since boot. `None` if it was gone before it could be looked up.
    pub started: Option<u64>,
    pub tid: Pid,
    pub process_name: Option<Text>,
    pub name: Option<Text>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FrameKind {
    /// Machine code of a file, or of an unknown place.
    #[default]
    Native,
    Kernel,
    /// Code that a language runtime made or interprets.
    Runtime,
    /// No code: frames are missing here.
    Gap,
}

impl FrameKind {
    /// Whether a user stack with this at its root is whole. `None` if such a stack has no user frames.
    pub fn completes_stack(self) -> Option<bool> {
        match self {
            Self::Native | Self::Runtime => Some(true),
            Self::Gap => Some(false),
            Self::Kernel => None,
        }
    }
}

/// What the weights of a profile are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleType {
    pub name: &'static str,
    pub unit: &'static str,
    pub folded: FoldedValue,
}

impl SampleType {
    pub const SAMPLES: Self = Self {
        name: "samples",
        unit: "count",
        folded: FoldedValue::Weight,
    };
    pub const CPU_TIME: Self = Self {
        name: "cpu",
        unit: "nanoseconds",
        folded: FoldedValue::Samples,
    };
}

/// The number that ends a line of folded stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoldedValue {
    Samples,
    Weight,
}

/// A place in the source. Inlining gives one address several, the innermost first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub function: Option<Text>,
    pub file: Option<Text>,
    pub line: Option<u32>,
}

/// One distinct code address.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub kind: FrameKind,
    /// An index into [`Profile::functions`].
    pub function: u32,
    /// As the file's own tables spell it. For the kernel, the offset in the function, which hides the kernel's layout.
    /// For a function that was read from a runtime, its line.
    pub address: u64,
    /// From the start of its function, if that is known.
    pub offset: Option<u64>,
    pub mangled: Option<Text>,
    pub path: Option<Text>,
    pub build_id: Option<Text>,
    pub first_line: Option<u32>,
    pub lines: Vec<Line>,
    pub instruction: Option<Text>,
}

impl Frame {
    /// The frame that stands for every address of its function.
    pub fn whole_function(&self) -> Self {
        Self {
            kind: self.kind,
            function: self.function,
            mangled: self.mangled.clone(),
            path: self.path.clone(),
            build_id: self.build_id.clone(),
            ..Self::default()
        }
    }

    /// A runtime's functions have no file that is mapped, and those of two source files may have one name. This
    /// file tells them apart.
    pub fn runtime_source(&self) -> Option<&Text> {
        match (self.kind, self.lines.first()) {
            (FrameKind::Runtime, Some(line)) => line.file.as_ref(),
            _ => None,
        }
    }

    pub fn is_whole_function(&self) -> bool {
        self.address == 0 && self.offset.is_none()
    }

    /// Whether it is known which function it lies in. `functions` are those of its run.
    pub fn is_named(&self, functions: &[Function]) -> bool {
        if self.is_whole_function() {
            let function = &functions[self.function as usize];
            return self.path.is_some() && &*function.name != Function::UNKNOWN;
        }
        // Only an address within a known function has an offset in it.
        self.offset.is_some()
    }

    /// The places in the functions that were inlined here, the innermost first.
    pub fn inlined(&self) -> &[Line] {
        &self.lines[..self.lines.len().saturating_sub(1)]
    }
}

/// The samples that share a cgroup, a thread and a stack.
#[derive(Clone, Debug)]
pub struct Row {
    /// The cgroup that the task was in, if known.
    pub cgroup: Option<Text>,
    pub thread: Option<Arc<Thread>>,
    /// Indexes into [`Profile::frames`], the innermost first. Never empty.
    pub stack: Arc<[u32]>,
    /// The frame whose function the samples count for: the innermost, or for a blocked thread the kernel's caller.
    pub own: u32,
    pub samples: u64,
    pub weight: u64,
    pub levels: Option<SparseWaits>,
    pub reason: Option<BlockReason>,
}

impl Row {
    /// One of no known cgroup or thread, which counts for its innermost frame. `None` for an empty stack.
    pub fn of_stack(stack: Vec<u32>, samples: u64, weight: u64) -> Option<Self> {
        Some(Self {
            cgroup: None,
            thread: None,
            own: *stack.first()?,
            stack: stack.into(),
            samples,
            weight,
            levels: None,
            reason: None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub session: Text,
    /// What [`Row::weight`] is.
    pub sample_type: SampleType,
    pub start: SystemTime,
    pub end: SystemTime,
    /// The time between the two that the samples describe.
    pub duration: Duration,
    pub detail: Detail,
    pub functions: Arc<[Function]>,
    pub frames: Arc<[Frame]>,
    pub rows: Vec<Row>,
    /// Cgroups that were sampled, but that the config excludes. No row names them.
    pub excluded: Vec<Text>,
    pub contention: Contention,
    /// The most contended first.
    pub contended_lines: Vec<ContendedLine>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct FunctionWeight {
    pub own: u64,
    /// Those of its own weight.
    pub samples: u64,
    pub total: u64,
}

/// Whether a cgroup is another, or lies below it.
pub fn is_within(cgroup: &str, ancestor: &str) -> bool {
    let rest = cgroup.strip_prefix(ancestor);
    ancestor == "/" || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Profile {
    /// `None` if the run names no functions.
    pub fn of_run(session: &Text, run: &FinishedRun) -> Option<Self> {
        let ranking = run.method.rankings.first()?;
        let mut rows = Vec::with_capacity(run.stacks.len());
        for samples in &run.stacks {
            rows.push(Row {
                cgroup: run.owners[samples.owner.index()].cgroup.clone(),
                thread: samples.thread.clone(),
                stack: samples.stack.clone(),
                own: samples.own,
                samples: samples.weights[SAMPLES],
                weight: samples.weights[ranking.column],
                levels: samples.levels.clone(),
                reason: samples.reason,
            });
        }
        Some(Self {
            session: session.clone(),
            sample_type: ranking.sample_type,
            start: run.time.start,
            end: run.time.end(),
            duration: run.time.covered(),
            detail: run.detail,
            functions: run.functions.clone(),
            frames: run.frames.clone(),
            rows,
            excluded: Vec::new(),
            contention: run.method.contention,
            contended_lines: run.contended_lines.clone(),
        })
    }

    /// One that was read from a file, and so has no session and no time.
    pub fn of_rows(sample_type: SampleType, table: FrameTable, rows: Vec<Row>) -> Self {
        let (functions, frames) = table.into_lists();
        Self {
            session: "".into(),
            sample_type,
            start: SystemTime::UNIX_EPOCH,
            end: SystemTime::UNIX_EPOCH,
            duration: Duration::ZERO,
            detail: Detail::Whole,
            functions,
            frames,
            rows,
            excluded: Vec::new(),
            contention: Contention::Unrelated,
            contended_lines: Vec::new(),
        }
    }

    /// The rows of a cgroup and its descendants. `/` is all of them.
    pub fn rows_of<'a>(&'a self, cgroup: &'a str) -> impl Iterator<Item = &'a Row> {
        self.rows
            .iter()
            .filter(move |row| is_within(row.cgroup.as_deref().unwrap_or("/"), cgroup))
    }

    /// Whether a cgroup has no rows because the config excludes it.
    pub fn excludes(&self, cgroup: &str) -> bool {
        cgroup != "/"
            && self.excluded.iter().any(|path| is_within(path, cgroup))
            && self.rows_of(cgroup).next().is_none()
    }

    /// The weight that one sample stands for, where all are meant to weigh alike, and else 1.
    pub fn period(&self) -> u64 {
        match self.sample_type.folded {
            FoldedValue::Samples => (self.total_weight() / self.total_samples().max(1)).max(1),
            FoldedValue::Weight => 1,
        }
    }

    pub fn total_weight(&self) -> u64 {
        let weights = self.rows.iter().map(|row| row.weight);
        weights.fold(0, u64::saturating_add)
    }

    pub fn total_samples(&self) -> u64 {
        let samples = self.rows.iter().map(|row| row.samples);
        samples.fold(0, u64::saturating_add)
    }

    /// For each function, the weight that counts for it, and that of all stacks that it is on.
    pub fn function_weights(&self) -> Vec<FunctionWeight> {
        let mut weights = vec![FunctionWeight::default(); self.functions.len()];
        // A function that recurses counts once in a row.
        let mut last_row = vec![usize::MAX; self.functions.len()];
        let function_of = |frame: u32| self.frames[frame as usize].function as usize;
        for (index, row) in self.rows.iter().enumerate() {
            let own = &mut weights[function_of(row.own)];
            own.own = own.own.saturating_add(row.weight);
            own.samples = own.samples.saturating_add(row.samples);
            for function in row.stack.iter().map(|frame| function_of(*frame)) {
                if std::mem::replace(&mut last_row[function], index) != index {
                    weights[function].total = weights[function].total.saturating_add(row.weight);
                }
            }
        }
        weights
    }

    pub fn function(&self, frame: u32) -> &Function {
        &self.functions[self.frames[frame as usize].function as usize]
    }
}
