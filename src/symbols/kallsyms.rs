//! The running kernel's functions: its own, its modules' and BPF programs.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::budget::Reservation;
use super::packed_functions::{PackedFunctions, Packer, Unpacker};
use super::table::Table;
use super::{RecordedKernel, elf, locate};
use crate::host::Host;
use crate::model::{Problem, Text};

/// kallsyms gives no sizes. Outside the kernel's own text and its modules, nothing is taken to be longer than this.
const MAX_DYNAMIC_FUNCTION: u64 = 256 << 10;
/// So many bytes of it are read at a time.
const PIECE: u64 = 64 << 10;
const SYSTEM_CALL_PREFIXES: [&str; 2] = ["__x64_sys_", "__arm64_sys_"];
/// How long kallsyms is trusted for BPF programs, when no change was reported: if one may have gone unseen, and if
/// events have been open to report it. Reading the file takes about 0.1 s.
const TRUSTED_UNWATCHED: Duration = Duration::from_secs(10);
const TRUSTED_WATCHED: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Kallsyms {
    /// The functions of the kernel's own text, which are most, and come first and in order.
    own: PackedFunctions,
    /// A name is followed by a tab and its module, as in the file.
    others: Table,
    /// From `_stext` to `_etext`.
    pub text: Range<u64>,
    /// The address of `_text`.
    image_start: u64,
    modules: Vec<Range<u64>>,
    /// When the reading began. `None` once dynamic code, such as a BPF program, is known to have come or gone.
    read_at: Option<Instant>,
}

/// Where the loaded modules lie.
fn modules(host: &Host) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let [_name, size, _users, _dependencies, _state, address, ..] = fields[..] else {
            return None;
        };
        let start = crate::syntax::number(address)?;
        Some(start..start.checked_add(size.parse().ok()?)?)
    };
    let list = std::fs::read_to_string(host.proc.join("modules")).unwrap_or_default();
    list.lines().filter_map(range).collect()
}

/// The fields are in the order of their weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Obscurity {
    is_not_system_call: bool,
    underscores: usize,
    is_local: bool,
    length: usize,
}

struct Row<'a> {
    address: u64,
    kind: u8,
    name: &'a [u8],
}

impl<'a> Row<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (digits, rest) = line.split_at(memchr::memchr(b' ', line)?);
        let [b' ', kind, b' ', name @ ..] = rest else {
            return None;
        };
        // The kernel writes nothing but hex digits there. A letter has bit 6 set, and its low bits count from 1.
        let value = |digit: &u8| u64::from((digit & 0xf) + 9 * (digit >> 6));
        let address = digits
            .iter()
            .fold(0, |high, digit| high << 4 | value(digit));
        Some(Self {
            address,
            kind: *kind,
            name: name.trim_ascii_end(),
        })
    }

    fn is_function(&self) -> bool {
        // `__pfx_` names the padding before a function.
        let is_marker = self.name.starts_with(b"__pfx_")
            || self.name.starts_with(b"$")
            || self.name.ends_with(b"text_start");
        matches!(self.kind, b't' | b'T' | b'w' | b'W') && !is_marker
    }

    /// Of the names at one address, the one with the least is the one that people know: a system call's own entry,
    /// and else the plainest.
    fn obscurity(&self) -> Obscurity {
        let is_system_call = SYSTEM_CALL_PREFIXES
            .iter()
            .any(|prefix| self.name.starts_with(prefix.as_bytes()));
        Obscurity {
            is_not_system_call: !is_system_call,
            underscores: self.name.iter().take_while(|byte| **byte == b'_').count(),
            is_local: self.kind == b't',
            length: self.name.len(),
        }
    }
}

/// The function that was read last. An alias may still replace its name.
struct LastFunction {
    address: u64,
    obscurity: Obscurity,
    name: Vec<u8>,
}

/// What is known while the file is read.
#[derive(Default)]
struct Progress {
    last_function: Option<LastFunction>,
    last_address: u64,
    /// Once the kernel's own text has ended, the addresses of all further symbols, functions or not.
    other_addresses: Option<Vec<u64>>,
    shows_addresses: bool,
}

fn hidden(cause: &str) -> Problem {
    Problem::degraded(
        format!("kernel functions show as [unknown]: {cause}"),
        "grant CAP_SYSLOG, with kernel.kptr_restrict at most 1",
    )
}

pub fn another_kernel() -> Problem {
    Problem::degraded(
        "kernel functions show as [unknown]: the recording is of another kernel",
        "replay it on that kernel",
    )
}

pub fn is_running(host: &Host, recorded: &RecordedKernel) -> bool {
    let Some(id) = &recorded.build_id else {
        let system = rustix::system::uname();
        return recorded.release.as_deref().map(str::as_bytes) == Some(system.release().to_bytes());
    };
    let notes = std::fs::read(host.sys.join("kernel/notes")).unwrap_or_default();
    elf::build_id(&notes, 4).is_some_and(|running| locate::same_build(id, &running))
}

impl Kallsyms {
    /// `None` if `memory` has no room for it.
    pub fn load(host: &Host, memory: &Reservation) -> Result<Option<Self>, Problem> {
        let file = File::open(host.proc.join("kallsyms"))
            .map_err(|error| hidden(&format!("kallsyms: {error}")))?;
        let mut kallsyms = Self {
            own: PackedFunctions::default(),
            others: Table::default(),
            text: 0..0,
            image_start: 0,
            modules: modules(host),
            read_at: Some(Instant::now()),
        };
        let Some(progress) = kallsyms.add_rows(file, memory) else {
            return Ok(None);
        };
        if !progress.shows_addresses {
            return Err(hidden("kallsyms hides their addresses"));
        }
        let mut addresses = progress.other_addresses.unwrap_or_default();
        // Only modules are out of order, and the stable sort is quick on what is nearly sorted.
        addresses.sort();
        kallsyms.set_sizes(&addresses);
        drop(addresses);
        kallsyms.others.finish();
        Ok(Some(kallsyms))
    }

    fn add_rows(&mut self, file: File, memory: &Reservation) -> Option<Progress> {
        let mut progress = Progress::default();
        let mut own = Packer::new()?;
        // The rows that have been read and not yet added, of which the last may be cut short.
        let mut rows = Vec::new();
        while (&file)
            .take(PIECE)
            .read_to_end(&mut rows)
            .is_ok_and(|len| len > 0)
        {
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', &rows) {
                if let Some(row) = Row::parse(&rows[start..end]) {
                    self.add_row(row, &mut own, &mut progress, memory)?;
                }
                start = end + 1;
            }
            rows.drain(..start);
        }
        if let Some(last) = progress.last_function.take() {
            self.others.add(last.address, 0, &last.name, memory)?;
        }
        self.own = own.finish(memory)?;
        Some(progress)
    }

    fn add_row(
        &mut self,
        row: Row,
        own: &mut Packer,
        progress: &mut Progress,
        memory: &Reservation,
    ) -> Option<()> {
        progress.shows_addresses |= row.address != 0;
        let is_past_own_text = self.text.end != 0 || row.address < progress.last_address;
        if is_past_own_text {
            progress.other_addresses.get_or_insert_default();
        }
        progress.last_address = row.address;
        // Aliases follow one another.
        let ended = progress
            .last_function
            .take_if(|last| last.address != row.address);
        match (&mut progress.other_addresses, ended) {
            (None, None) => {}
            (None, Some(last)) => own.add((last.address, row.address), &last.name, memory)?,
            (Some(addresses), ended) => {
                memory.take(size_of_val(&row.address))?;
                addresses.push(row.address);
                if let Some(last) = ended {
                    self.others.add(last.address, 0, &last.name, memory)?;
                }
            }
        }
        match row.name {
            b"_text" => self.image_start = row.address,
            b"_stext" => self.text.start = row.address,
            b"_etext" => self.text.end = row.address,
            name if row.is_function() => {
                let obscurity = row.obscurity();
                let alias = progress.last_function.as_ref();
                if alias.is_none_or(|alias| obscurity < alias.obscurity) {
                    progress.last_function = Some(LastFunction {
                        address: row.address,
                        obscurity,
                        name: name.to_vec(),
                    });
                }
            }
            _ => {}
        }
        Some(())
    }

    /// A function ends at the next symbol, or with the text or module that it lies in.
    fn set_sizes(&mut self, addresses: &[u64]) {
        self.others.entries.sort_by_key(|entry| entry.start);
        let mut later = addresses.iter().copied().peekable();
        for entry in &mut self.others.entries {
            while later.next_if(|address| *address <= entry.start).is_some() {}
            let next = later.peek().copied().unwrap_or(u64::MAX);
            let mut regions = std::iter::once(&self.text).chain(&self.modules);
            let limit = match regions.find(|region| region.contains(&entry.start)) {
                Some(region) => region.end,
                None => entry.start.saturating_add(MAX_DYNAMIC_FUNCTION),
            };
            entry.size = (next.min(limit) - entry.start).try_into().unwrap_or(0);
        }
    }

    pub fn bytes(&self) -> usize {
        self.own.bytes() + self.others.bytes()
    }

    pub fn finder(&self) -> Finder<'_> {
        Finder {
            own: self.own.unpacker(),
            others: &self.others,
        }
    }

    /// Dynamic code came or went.
    pub fn note_change(&mut self) {
        self.read_at = None;
    }

    /// Whether code at this address may have come or gone with no trace in the list of modules.
    fn is_dynamic(&self, address: &u64) -> bool {
        !self.text.contains(address) && !self.modules.iter().any(|module| module.contains(address))
    }

    fn is_trusted(&self, unchanged_since: Option<Instant>, now: Instant) -> bool {
        self.read_at.is_some_and(|read_at| {
            let is_watched = unchanged_since.is_some_and(|since| since <= read_at);
            now - read_at
                < if is_watched {
                    TRUSTED_WATCHED
                } else {
                    TRUSTED_UNWATCHED
                }
        })
    }

    /// Whether it still holds for these addresses. No dynamic code came or went after `unchanged_since`.
    pub fn is_current(
        &self,
        host: &Host,
        addresses: &[u64],
        unchanged_since: Option<Instant>,
    ) -> bool {
        let is_trusted = self.is_trusted(unchanged_since, Instant::now());
        self.modules == modules(host)
            && (is_trusted || !addresses.iter().any(|address| self.is_dynamic(address)))
    }

    /// What to add to a recording's kernel addresses to get this kernel's, if it is the same kernel.
    pub fn shift_from(&self, recorded: &RecordedKernel) -> Option<u64> {
        let (address, is_stext) = recorded.anchor?;
        let anchor = if is_stext {
            self.text.start
        } else {
            self.image_start
        };
        let shift = anchor.wrapping_sub(address);
        // Without a build id, only the same release at the same address passes for the same kernel.
        (recorded.build_id.is_some() || shift == 0).then_some(shift)
    }
}

/// Looks up the kernel's functions, most quickly in the order of their addresses.
pub struct Finder<'a> {
    own: Unpacker<'a>,
    others: &'a Table,
}

impl Finder<'_> {
    /// The name and the bounds of the function at an address. A module's name follows after a tab.
    pub fn find(&mut self, address: u64) -> Option<(Text, (u64, u64))> {
        if let Some(entry) = self.others.entry(address) {
            return Some((self.others.name(entry, None)?, (entry.start, entry.end())));
        }
        self.own.find(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(kallsyms: &str) -> Result<Option<Kallsyms>, Problem> {
        let root = crate::host::fake_root([
            ("proc/kallsyms", kallsyms),
            ("proc/modules", "ext4 256 0 - Live 0x9000\n"),
        ]);
        Kallsyms::load(&Host::under(root.path()), &Reservation::of(1 << 20))
    }

    fn name_at(kallsyms: &Kallsyms, address: u64) -> Option<Text> {
        kallsyms.finder().find(address).map(|(name, _)| name)
    }

    #[test]
    fn dynamic_code_is_trusted_for_longer_while_events_report_its_changes() {
        let before = Instant::now();
        let mut kallsyms = load("1000 T _stext\n1000 T first\n").unwrap().unwrap();
        let later = Instant::now() + Duration::from_secs(60);
        assert!(kallsyms.is_trusted(None, kallsyms.read_at.unwrap()));
        assert!(!kallsyms.is_trusted(None, later));
        assert!(!kallsyms.is_trusted(Some(later), later));
        assert!(kallsyms.is_trusted(Some(before), later));
        assert!(!kallsyms.is_trusted(Some(before), later + TRUSTED_WATCHED));
        kallsyms.note_change();
        assert!(!kallsyms.is_trusted(Some(before), later));
    }

    #[test]
    fn a_function_ends_with_its_text_or_module() {
        let rows = "1000 T _stext\n1000 T first\n1100 t last\n1200 T _etext\n\
                    9000 t read_dir\t[ext4]\n800000 t bpf_prog_1_x\t[bpf]\n";
        let kallsyms = load(rows).unwrap().unwrap();
        for (address, expected) in [
            (0x1000, Some("first")),
            (0x11ff, Some("last")),
            (0x1200, None),
            (0x90ff, Some("read_dir\t[ext4]")),
            (0x9100, None),
            (0x80_0010, Some("bpf_prog_1_x\t[bpf]")),
            (0x90_0000, None),
        ] {
            assert_eq!(name_at(&kallsyms, address).as_deref(), expected);
        }
    }

    #[test]
    fn of_a_functions_aliases_the_known_one_is_picked() {
        for (aliases, known) in [
            (
                [
                    "t __do_sys_getppid",
                    "T __ia32_sys_getppid",
                    "T __x64_sys_getppid",
                ],
                "__x64_sys_getppid",
            ),
            (["T __memcpy", "T memcpy", "T __pi_memcpy"], "memcpy"),
            (
                ["t loop", "T clear_page", "T clear_page_start"],
                "clear_page",
            ),
        ] {
            let rows = aliases.map(|alias| format!("1000 {alias}\n")).concat();
            let in_text = format!("1000 T _stext\n{rows}1200 T _etext\n");
            let after_text = format!("100 T _stext\n200 T _etext\n{rows}");
            for file in [in_text, after_text] {
                let name = name_at(&load(&file).unwrap().unwrap(), 0x1000);
                assert_eq!(name.as_deref(), Some(known));
            }
        }
    }

    #[test]
    fn rows_that_lie_across_two_pieces_keep_their_addresses_and_names() {
        let address = |index: u64| 0xffff_ffff_8100_0000 + 16 * index;
        let row = |index| format!("{:016x} t function_{index}\n", address(index));
        let rows: String = (0..5000).map(row).collect();
        assert!(rows.len() as u64 > 2 * PIECE);
        let kallsyms = load(&rows).unwrap().unwrap();
        for index in 0..5000 {
            let name = name_at(&kallsyms, address(index));
            assert_eq!(name.as_deref(), Some(&*format!("function_{index}")));
        }
    }

    #[test]
    fn hidden_addresses_give_a_reason() {
        let problem = load("0000 T _stext\n0000 T first\n").unwrap_err();
        assert!(problem.remedy.contains("CAP_SYSLOG"));
    }
}
