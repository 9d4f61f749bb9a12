//! Makes up the perf.data of `perf record -a -e arm_spe//` on a Neoverse N1, and knows what is in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use perf_event_open_sys::bindings::*;
use pmuscope::model::{Attr, Flag};

use super::records::{Fields, Spe, bytes, padded, pair, record};

pub const MIDR: u64 = 0x413F_D0C1;
pub const FUNCTIONS: [&str; 3] = ["alpha", "beta", "delta"];
/// Each thread with its process.
pub const THREADS: [(u32, u32); 4] = [(100, 100), (200, 200), (200, 201), (300, 300)];
/// A data source, its level and its latency.
pub const LEVELS: [(u8, &str, u16); 4] = [
    (0x0, "l1", 6),
    (0x8, "l2", 20),
    (0xB, "l3", 90),
    (0xE, "dram", 300),
];
/// The line on which `alpha` stores to one word and `beta` loads another from a peer's cache.
pub const SHARED_LINE: u64 = 0x7700_0040;
const PMU: u64 = 8;
const BASE: u64 = 0x5555_0000_0000;
const CPUS: u32 = 2;
const NANOSECONDS_A_TICK: u64 = 40;

#[derive(Clone, Default)]
pub struct Capture {
    pub records: usize,
    /// The program that all processes run.
    pub program: String,
    pub context_packets: bool,
    /// The AUXTRACE_INFO of perf 6.13, with a MIDR for each CPU.
    pub new_info: bool,
    pub false_sharing: bool,
    /// The period that perf was asked for, if not 4096.
    pub period: Option<u64>,
}

/// Records by process, function and level. A store has no level.
pub type Truth = BTreeMap<(u32, &'static str, &'static str), u64>;

pub fn attr_bytes(attr: &Attr) -> Vec<u8> {
    let mut words = [0; 16];
    words[..6].copy_from_slice(&[
        pair(attr.pmu, 128),
        attr.config[0],
        attr.period,
        attr.sample_type,
        0,
        attr.flags,
    ]);
    bytes(&words)
}

impl Capture {
    fn prelude(&self, attr: &Attr) -> Vec<u8> {
        let per_cpu =
            (0..CPUS).flat_map(|cpu| [0x1010_1010_1010_1010, cpu.into(), 3, MIDR, PMU, 1024]);
        let info: Vec<_> = if self.new_info {
            [4, 2, 4, PMU, CPUS.into()]
                .into_iter()
                .chain(per_cpu)
                .collect()
        } else {
            vec![4, PMU, 1]
        };
        let mut out = [
            record(79, 0, &bytes(&[21, NANOSECONDS_A_TICK << 21, 0, 0, 0, 1])),
            record(70, 0, &bytes(&info)),
        ]
        .concat();
        for (pid, tid) in THREADS {
            let task = Fields {
                pid,
                tid,
                id: 2,
                ..Fields::default()
            };
            out.extend(task.other(
                attr,
                PERF_RECORD_COMM,
                0,
                &[bytes(&[pair(pid, tid)]), padded(&format!("task{tid}"))].concat(),
            ));
            let mapping = bytes(&[pair(pid, tid), BASE, 1 << 30, 0, 0, 0, 0, pair(5, 2)]);
            out.extend(task.other(
                attr,
                PERF_RECORD_MMAP2,
                PERF_RECORD_MISC_USER,
                &[mapping, padded(&self.program)].concat(),
            ));
        }
        out
    }

    /// Each CPU gives its two threads turns of this many records. Their data is cut into chunks anywhere between records.
    fn body(&self, attr: &Attr, out: &mut impl Write) -> Truth {
        const TURN: usize = 500;
        let functions = FUNCTIONS.map(|name| (name, super::symbol(&self.program, name)));
        let (mut rng, mut truth, mut written) = (
            fastrand::Rng::with_seed(1),
            [[[0; 5]; 3]; 4],
            [0; CPUS as usize],
        );
        let turns = self.records / TURN / CPUS as usize;
        for round in (0..turns).collect::<Vec<_>>().chunks(16) {
            for cpu in 0..CPUS {
                let mut aux = Vec::new();
                for turn in round {
                    let (thread, start) = (
                        cpu as usize + turn % 2 * 2,
                        1000 + (turn * (TURN + 10)) as u64,
                    );
                    let ((pid, tid), before) = (THREADS[thread], THREADS[(thread + 2) % 4]);
                    let leaving = Fields {
                        pid: before.0,
                        tid: before.1,
                        cpu,
                        id: 2,
                        time: start * NANOSECONDS_A_TICK,
                        ..Fields::default()
                    };
                    out.write_all(&if self.context_packets {
                        Vec::new()
                    } else {
                        leaving.switch_to(attr, pid, tid)
                    })
                    .unwrap();
                    for ticks in (start + 2..).take(TURN) {
                        let (function, level) = (rng.usize(..6) % 4 % 3, rng.usize(..8) % 5);
                        let (address, size) = functions[function].1;
                        let (source, latency) = LEVELS
                            .get(level)
                            .map_or((None, 9), |level| (Some(level.0), level.2));
                        let context = self.context_packets.then_some(tid);
                        let mut one = Spe {
                            pc: BASE + address + rng.u64(..size),
                            store: source.is_none(),
                            latency,
                            source,
                            address: rng.u64(..1 << 40),
                            context,
                            ticks,
                            events: 0,
                        };
                        match (self.false_sharing && pid == 200, function, level) {
                            (true, 0, 4) => {
                                (one.pc, one.address) = (BASE + address + 4, SHARED_LINE)
                            }
                            (true, 1, 1) => {
                                (one.pc, one.address, one.source) =
                                    (BASE + address + 8, SHARED_LINE + 0x18, Some(0x9))
                            }
                            _ => {}
                        }
                        one.write(&mut aux);
                        truth[thread][function][level] += 1;
                    }
                }
                let offset = std::mem::replace(&mut written[cpu as usize], 0);
                written[cpu as usize] = offset + aux.len() as u64;
                out.write_all(&record(
                    71,
                    0,
                    &bytes(&[
                        aux.len() as u64,
                        offset,
                        0,
                        pair(cpu, u32::MAX),
                        pair(cpu, 0),
                    ]),
                ))
                .unwrap();
                out.write_all(&aux).unwrap();
            }
            out.write_all(&record(68, 0, &[])).unwrap();
        }
        let mut sums = Truth::new();
        for (thread, function, level) in (0..60).map(|index| (index / 15, index / 5 % 3, index % 5))
        {
            *sums
                .entry((
                    THREADS[thread].0,
                    FUNCTIONS[function],
                    LEVELS.get(level).map_or("", |level| level.1),
                ))
                .or_default() += truth[thread][function][level];
        }
        sums
    }

    pub fn write(&self, path: &Path) -> Truth {
        let fields = PERF_SAMPLE_IP
            | PERF_SAMPLE_TID
            | PERF_SAMPLE_TIME
            | PERF_SAMPLE_CPU
            | PERF_SAMPLE_IDENTIFIER;
        let spe = Attr {
            period: self.period.unwrap_or(4096),
            ..Attr::new(PMU as u32, 0x6_0000_0001)
        }
        .sampling(fields | PERF_SAMPLE_DATA_SRC)
        .with(&[Flag::SampleIdAll]);
        let flags = [
            Flag::SampleIdAll,
            Flag::Mmap,
            Flag::Mmap2,
            Flag::Comm,
            Flag::Task,
            Flag::ContextSwitch,
        ];
        let dummy = Attr {
            period: 1,
            ..Attr::software(PERF_COUNT_SW_DUMMY)
        }
        .sampling(fields)
        .with(&flags);
        let events = [
            bytes(&[1, 2]),
            attr_bytes(&spe),
            bytes(&[104, 8]),
            attr_bytes(&dummy),
            bytes(&[112, 8]),
        ]
        .concat();
        let (mut out, start) = (
            BufWriter::new(File::create(path).unwrap()),
            104 + events.len() as u64,
        );
        out.write_all(&[&[0; 104], &events[..], &self.prelude(&dummy)].concat())
            .unwrap();
        let truth = self.body(&dummy, &mut out);
        // The one feature is CPUID. The new info has the MIDRs itself, so there it holds another chip's.
        let (end, cpuid) = (
            out.stream_position().unwrap(),
            padded(&format!(
                "{:#018x}",
                if self.new_info { 0x481F_D010 } else { MIDR }
            )),
        );
        out.write_all(
            &[
                &bytes(&[end + 16, 4 + cpuid.len() as u64]),
                &(cpuid.len() as u32).to_le_bytes()[..],
                &cpuid,
            ]
            .concat(),
        )
        .unwrap();
        out.rewind().unwrap();
        out.write_all(
            &[
                b"PERFILE2",
                &bytes(&[104, 144, 120, 288, start, end - start, 0, 0, 1 << 9])[..],
            ]
            .concat(),
        )
        .unwrap();
        out.flush().unwrap();
        truth
    }
}
