//! The running kernel's functions: its own, its modules' and BPF programs.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::Instant;

use super::table::{Found, Table};
use crate::host::Host;
use crate::model::{Problem, Text};

/// kallsyms gives no sizes. Outside the kernel's own text and its modules, nothing is taken to be longer than this.
const MAX_LOOSE: u64 = 256 << 10;

#[derive(Debug)]
pub struct Kallsyms {
    /// A name is followed by a tab and its module, as in the file.
    table: Table,
    pub text: Range<u64>,
    /// The addresses of `_text` and `_stext`, by which a recording says where the kernel lay.
    pub anchors: [u64; 2],
    pub modules: Vec<Range<u64>>,
    pub read: Instant,
}

/// Where the loaded modules lie.
pub fn modules(host: &Host) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let start = crate::syntax::number(fields.get(5)?)?;
        Some(start..start.checked_add(fields[1].parse().ok()?)?)
    };
    std::fs::read_to_string(host.proc.join("modules"))
        .unwrap_or_default()
        .lines()
        .filter_map(range)
        .collect()
}

impl Kallsyms {
    pub fn load(host: &Host) -> Result<Self, Problem> {
        let hidden = |cause: &str| {
            Problem::degraded(
                format!("kernel functions show as [unknown]: {cause}"),
                "grant CAP_SYSLOG, with kernel.kptr_restrict at most 1",
            )
        };
        let file = std::fs::File::open(host.proc.join("kallsyms"))
            .map_err(|error| hidden(&format!("kallsyms: {error}")))?;
        let (mut reader, mut line) = (BufReader::with_capacity(64 << 10, file), String::new());
        let (mut table, mut starts, mut marks) = (Table::default(), Vec::new(), [0; 3]);
        while reader.read_line(&mut line).is_ok_and(|len| len > 0) {
            let mut fields = line.trim_end().splitn(3, ' ');
            if let (Some(Ok(address)), Some(kind), Some(name)) = (
                fields.next().map(|hex| u64::from_str_radix(hex, 16)),
                fields.next(),
                fields.next(),
            ) {
                starts.push(address);
                match ["_text", "_stext", "_etext"]
                    .iter()
                    .position(|mark| *mark == name)
                {
                    Some(mark) => marks[mark] = address,
                    // `__pfx_` names the padding before a function.
                    None if "tTwW".contains(kind)
                        && !name.starts_with("__pfx_")
                        && !name.starts_with('$')
                        && !name.ends_with("text_start") =>
                    {
                        table.add(address, 1, name.as_bytes());
                    }
                    None => {}
                }
            }
            line.clear();
        }
        if starts.iter().all(|address| *address == 0) {
            return Err(hidden("kallsyms hides their addresses"));
        }
        starts.sort_unstable();
        let (text, modules) = (marks[1]..marks[2], modules(host));
        for entry in &mut table.entries {
            let next = starts
                .get(starts.partition_point(|start| *start <= entry.start))
                .copied()
                .unwrap_or(u64::MAX);
            let home = [&text]
                .into_iter()
                .chain(&modules)
                .find(|range| range.contains(&entry.start));
            let end = home.map_or(entry.start.saturating_add(MAX_LOOSE), |range| range.end);
            entry.size = (next.min(end) - entry.start).try_into().unwrap_or(0);
        }
        table.finish();
        Ok(Self {
            table,
            text,
            anchors: [marks[0], marks[1]],
            modules,
            read: Instant::now(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.table.bytes()
    }

    /// Whether code at this address may have come or gone with no trace in the list of modules.
    pub fn is_loose(&self, address: u64) -> bool {
        !self.text.contains(&address)
            && !self.modules.iter().any(|module| module.contains(&address))
    }

    /// The function, and its module in brackets unless it is the kernel's own.
    pub fn find(&self, address: u64) -> Option<(Found, Option<Text>)> {
        let found = self.table.find(address, None)?;
        Some(match found.name.split_once('\t') {
            Some((name, module)) => (
                Found {
                    name: name.into(),
                    ..found
                },
                Some(module.into()),
            ),
            None => (found, None),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(kallsyms: &str) -> Result<Kallsyms, Problem> {
        let root = crate::host::fake_root([
            ("proc/kallsyms", kallsyms),
            ("proc/modules", "ext4 256 0 - Live 0x9000\n"),
        ]);
        Kallsyms::load(&Host::under(root.path()))
    }

    #[test]
    fn a_function_ends_with_its_text_or_module() {
        let table = load("1000 T _stext\n1000 T first\n1100 t last\n1200 T _etext\n9000 t read_dir\t[ext4]\n800000 t bpf_prog_1_x\t[bpf]\n").unwrap();
        let name = |address| {
            table
                .find(address)
                .map(|(found, module)| format!("{}{}", found.name, module.unwrap_or_default()))
        };
        let names = [0x1000, 0x11ff, 0x1200, 0x90ff, 0x9100, 0x80_0010, 0x90_0000].map(name);
        assert_eq!(
            names.each_ref().map(Option::as_deref),
            [
                Some("first"),
                Some("last"),
                None,
                Some("read_dir[ext4]"),
                None,
                Some("bpf_prog_1_x[bpf]"),
                None
            ]
        );
    }

    #[test]
    fn hidden_addresses_give_a_reason() {
        assert!(
            load("0000 T _stext\n0000 T first\n")
                .unwrap_err()
                .remedy
                .contains("CAP_SYSLOG")
        );
    }
}
