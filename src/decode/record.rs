//! The records that the kernel writes to a ring, and perf to a file.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings::*;

use super::{Reader, Words};
use crate::model::{Attr, CgroupId, CpuId, Device, FileId, Flag, Inode, Mapping, Pid};

pub const HEADER_LEN: usize = 8;

/// The type and the whole size from a record's header.
#[inline]
pub fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    let word = Reader(bytes).u64()?;
    Some((word as u32, (word >> 48) as usize))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CpuMode {
    #[default]
    User,
    Kernel,
    /// A guest or the hypervisor, whose addresses mean nothing on this kernel.
    Foreign,
}

impl CpuMode {
    #[inline]
    fn of(misc: u32) -> Self {
        match misc & PERF_RECORD_MISC_CPUMODE_MASK {
            PERF_RECORD_MISC_KERNEL => Self::Kernel,
            PERF_RECORD_MISC_USER | PERF_RECORD_MISC_CPUMODE_UNKNOWN => Self::User,
            _ => Self::Foreign,
        }
    }
}

/// A thread and its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Task {
    pub pid: Pid,
    pub tid: Pid,
}

impl Task {
    #[inline]
    fn read(reader: &mut Reader) -> Option<Self> {
        Some(Self {
            pid: reader.u32()?,
            tid: reader.u32()?,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample<'a> {
    pub mode: CpuMode,
    pub id: u64,
    pub ip: u64,
    pub task: Option<Task>,
    pub time: u64,
    pub address: u64,
    pub cpu: Option<CpuId>,
    pub period: u64,
    /// The words of `PERF_SAMPLE_READ`, laid out as `read()` gives them.
    pub read: Words<'a>,
    pub callchain: Words<'a>,
    pub raw: &'a [u8],
    /// Three words for each branch: from, to and flags.
    pub branches: Words<'a>,
    /// The user registers that the attr names, and the top of the user stack.
    pub registers: Words<'a>,
    pub stack: Words<'a>,
    pub weight: u64,
    pub data_source: Option<u64>,
    pub physical: u64,
    pub cgroup: Option<CgroupId>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record<'a> {
    Sample(Sample<'a>),
    /// An executable mapping.
    Mmap {
        pid: Pid,
        mode: CpuMode,
        mapping: Mapping,
    },
    Comm {
        task: Task,
        name: &'a [u8],
        exec: bool,
    },
    Fork {
        child: Task,
        parent: Task,
    },
    Exit(Task),
    /// Records of any type that did not fit the ring.
    Lost(u64),
    LostSamples(u64),
    Throttle,
    Aux {
        offset: u64,
        size: u64,
        flags: u64,
    },
    /// `running` holds the CPU from now on; `None` if that is a task that the recording does not follow.
    Switch {
        cpu: Option<CpuId>,
        running: Option<Task>,
        before: Option<Task>,
    },
    Cgroup {
        id: CgroupId,
        path: &'a [u8],
    },
    /// Kernel code, such as a BPF program, came or went.
    KernelSymbol,
    Other,
}

/// The fields that end every record but a sample.
#[derive(Default)]
struct Trailer {
    task: Option<Task>,
    time: Option<u64>,
    cpu: Option<CpuId>,
}

const TRAILER: u32 = PERF_SAMPLE_TID
    | PERF_SAMPLE_TIME
    | PERF_SAMPLE_ID
    | PERF_SAMPLE_STREAM_ID
    | PERF_SAMPLE_CPU
    | PERF_SAMPLE_IDENTIFIER;

#[inline]
fn words_of(attr: &Attr, fields: u32) -> usize {
    (attr.sample_type & u64::from(fields)).count_ones() as usize
}

/// The next word if the attr asks for the field, else 0.
#[inline]
fn field(attr: &Attr, reader: &mut Reader, field: u32) -> Option<u64> {
    if attr.samples(field) {
        reader.u64()
    } else {
        Some(0)
    }
}

fn trailer(attr: &Attr, bytes: &[u8]) -> Option<Trailer> {
    let mut trailer = Trailer::default();
    if attr.has(Flag::SampleIdAll) {
        let reader = &mut Reader::at(bytes, bytes.len().checked_sub(8 * words_of(attr, TRAILER))?);
        trailer.task = if attr.samples(PERF_SAMPLE_TID) {
            Some(Task::read(reader)?)
        } else {
            None
        };
        trailer.time =
            attr.samples(PERF_SAMPLE_TIME)
                .then_some(field(attr, reader, PERF_SAMPLE_TIME)?);
        reader.take(8 * words_of(attr, PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID))?;
        trailer.cpu = if attr.samples(PERF_SAMPLE_CPU) {
            Some(CpuId(reader.u32()?))
        } else {
            None
        };
    }
    Some(trailer)
}

/// A record's time, without parsing the rest.
#[inline]
pub fn time(attr: &Attr, bytes: &[u8]) -> Option<u64> {
    if header(bytes)?.0 != PERF_RECORD_SAMPLE {
        return trailer(attr, bytes)?.time;
    }
    let before = words_of(
        attr,
        PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID,
    );
    Words::new(bytes)
        .get(1 + before)
        .filter(|_| attr.samples(PERF_SAMPLE_TIME))
}

/// The CPU that a record was written on.
pub fn cpu(attr: &Attr, bytes: &[u8]) -> Option<CpuId> {
    match parse(attr, bytes)? {
        Record::Sample(sample) => sample.cpu,
        _ => trailer(attr, bytes)?.cpu,
    }
}

/// The id of the event that wrote a record. Events that share a ring or file keep it in the same place.
#[inline]
pub fn id(attr: &Attr, bytes: &[u8]) -> Option<u64> {
    let (words, sample) = (Words::new(bytes), header(bytes)?.0 == PERF_RECORD_SAMPLE);
    let (before, after) = if attr.samples(PERF_SAMPLE_IDENTIFIER) {
        (0, 0)
    } else if attr.samples(PERF_SAMPLE_ID) {
        let before = words_of(
            attr,
            PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR,
        );
        (
            before,
            words_of(attr, PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU),
        )
    } else {
        return None;
    };
    if sample {
        words.get(1 + before)
    } else {
        words
            .get(words.0.len().checked_sub(1 + after)?)
            .filter(|_| attr.has(Flag::SampleIdAll))
    }
}

#[inline]
fn read_values<'a>(attr: &Attr, reader: &mut Reader<'a>) -> Option<Words<'a>> {
    let count = |bits: u32| u64::from((attr.read_format & u64::from(bits)).count_ones());
    let times = count(PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING);
    let each = 1 + count(PERF_FORMAT_ID | PERF_FORMAT_LOST);
    let values = if count(PERF_FORMAT_GROUP) == 1 {
        reader.clone().u64()?.checked_mul(each)?.checked_add(1)?
    } else {
        each
    };
    reader.words(values.checked_add(times)?)
}

#[inline]
fn registers<'a>(reader: &mut Reader<'a>, mask: u64) -> Option<Words<'a>> {
    let present = reader.u64()? != 0;
    reader.words(if present { mask.count_ones().into() } else { 0 })
}

#[inline]
fn sample<'a>(attr: &Attr, misc: u32, reader: &mut Reader<'a>) -> Option<Sample<'a>> {
    let mut sample = Sample {
        mode: CpuMode::of(misc),
        period: 1,
        ..Sample::default()
    };
    sample.id = field(attr, reader, PERF_SAMPLE_IDENTIFIER)?;
    sample.ip = field(attr, reader, PERF_SAMPLE_IP)?;
    if attr.samples(PERF_SAMPLE_TID) {
        sample.task = Some(Task::read(reader)?);
    }
    sample.time = field(attr, reader, PERF_SAMPLE_TIME)?;
    sample.address = field(attr, reader, PERF_SAMPLE_ADDR)?;
    sample.id |= field(attr, reader, PERF_SAMPLE_ID)?;
    field(attr, reader, PERF_SAMPLE_STREAM_ID)?;
    if attr.samples(PERF_SAMPLE_CPU) {
        sample.cpu = Some(CpuId(reader.u64()? as u32));
    }
    if attr.samples(PERF_SAMPLE_PERIOD) {
        sample.period = reader.u64()?;
    } else if !attr.has(Flag::Freq) {
        sample.period = attr.period.max(1);
    }
    if attr.samples(PERF_SAMPLE_READ) {
        sample.read = read_values(attr, reader)?;
    }
    let depth = field(attr, reader, PERF_SAMPLE_CALLCHAIN)?;
    sample.callchain = reader.words(depth)?;
    if attr.samples(PERF_SAMPLE_RAW) {
        let len = reader.u32()?;
        sample.raw = reader.take(len as usize)?;
    }
    if attr.samples(PERF_SAMPLE_BRANCH_STACK) {
        let has = |bit: u32| u64::from(attr.branch_sample_type & u64::from(bit) != 0);
        let count = reader.u64()?;
        reader.words(has(PERF_SAMPLE_BRANCH_HW_INDEX))?;
        sample.branches = reader.words(count.checked_mul(3)?)?;
        reader.words(count * has(PERF_SAMPLE_BRANCH_COUNTERS))?;
    }
    if attr.samples(PERF_SAMPLE_REGS_USER) {
        sample.registers = registers(reader, attr.regs_user)?;
    }
    let stack = field(attr, reader, PERF_SAMPLE_STACK_USER)?;
    if stack > 0 {
        let (copy, filled) = (reader.take(usize::try_from(stack).ok()?)?, reader.u64()?);
        sample.stack = Words::new(&copy[..filled.min(stack) as usize]);
    }
    // Of the weight struct, the first 32 bits are the load's latency.
    sample.weight = field(attr, reader, PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT)?;
    if attr.samples(PERF_SAMPLE_WEIGHT_STRUCT) {
        sample.weight &= u64::from(u32::MAX);
    }
    sample.data_source =
        attr.samples(PERF_SAMPLE_DATA_SRC)
            .then_some(field(attr, reader, PERF_SAMPLE_DATA_SRC)?);
    field(attr, reader, PERF_SAMPLE_TRANSACTION)?;
    if attr.samples(PERF_SAMPLE_REGS_INTR) {
        registers(reader, attr.regs_intr)?;
    }
    sample.physical = field(attr, reader, PERF_SAMPLE_PHYS_ADDR)?;
    sample.cgroup = attr.samples(PERF_SAMPLE_CGROUP).then_some(CgroupId(field(
        attr,
        reader,
        PERF_SAMPLE_CGROUP,
    )?));
    Some(sample)
}

fn inode(reader: &mut Reader) -> Option<Inode> {
    let device = Device {
        major: reader.u32()?,
        minor: reader.u32()?,
    };
    let number = reader.u64()?;
    // The kernel's generation has 32 bits, and is 0 where the file system keeps none.
    let generation = Some(reader.u64()? as u32).filter(|generation| *generation != 0);
    Some(Inode {
        device,
        number,
        generation,
    })
}

fn mmap<'a>(kind: u32, misc: u32, reader: &mut Reader) -> Option<Record<'a>> {
    let pid = Task::read(reader)?.pid;
    let (start, len, offset) = (reader.u64()?, reader.u64()?, reader.u64()?);
    let mut file = FileId::Unknown;
    if kind == PERF_RECORD_MMAP2 {
        let identity = reader.take(24)?;
        reader.u64()?;
        // Some kernels leave the build-id flag set for all events once one has asked for it, so the size is checked too.
        file = if misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0
            && identity[1..4] == [0; 3]
            && (1..=20).contains(&identity[0])
        {
            FileId::Build(identity[4..][..identity[0].into()].to_vec())
        } else {
            FileId::Inode(inode(&mut Reader(identity))?)
        };
    }
    if misc & PERF_RECORD_MISC_MMAP_DATA != 0 {
        return Some(Record::Other);
    }
    let path = OsStr::from_bytes(reader.c_string()).into();
    let mapping = Mapping {
        start,
        end: start.saturating_add(len),
        offset,
        path,
        file,
    };
    Some(Record::Mmap {
        pid,
        mode: CpuMode::of(misc),
        mapping,
    })
}

/// Parses one whole record, written by an event with this attr. `None` if it is too short for its fields.
#[inline]
pub fn parse<'a>(attr: &Attr, bytes: &'a [u8]) -> Option<Record<'a>> {
    let reader = &mut Reader(bytes);
    let (kind, misc, _size) = (reader.u32()?, u32::from(reader.u16()?), reader.u16()?);
    Some(match kind {
        PERF_RECORD_SAMPLE => Record::Sample(sample(attr, misc, reader)?),
        PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => mmap(kind, misc, reader)?,
        PERF_RECORD_COMM => Record::Comm {
            task: Task::read(reader)?,
            name: reader.c_string(),
            exec: misc & PERF_RECORD_MISC_COMM_EXEC != 0,
        },
        PERF_RECORD_FORK | PERF_RECORD_EXIT => {
            let (pids, tids) = (Task::read(reader)?, Task::read(reader)?);
            let (child, parent) = (
                Task {
                    pid: pids.pid,
                    tid: tids.pid,
                },
                Task {
                    pid: pids.tid,
                    tid: tids.tid,
                },
            );
            if kind == PERF_RECORD_FORK {
                Record::Fork { child, parent }
            } else {
                Record::Exit(child)
            }
        }
        PERF_RECORD_LOST => Record::Lost(reader.words(2)?.get(1)?),
        PERF_RECORD_LOST_SAMPLES => Record::LostSamples(reader.u64()?),
        PERF_RECORD_THROTTLE => Record::Throttle,
        PERF_RECORD_AUX => Record::Aux {
            offset: reader.u64()?,
            size: reader.u64()?,
            flags: reader.u64()?,
        },
        PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE | PERF_RECORD_ITRACE_START => {
            let Trailer { task, cpu, .. } = trailer(attr, bytes)?;
            let other = if kind == PERF_RECORD_SWITCH {
                None
            } else {
                Some(Task::read(reader)?)
            };
            let (before, running) = match (kind, misc & PERF_RECORD_MISC_SWITCH_OUT != 0) {
                (PERF_RECORD_ITRACE_START, _) => (other, other),
                (_, true) => (task, other),
                (_, false) => (other, task),
            };
            Record::Switch {
                cpu,
                running,
                before,
            }
        }
        PERF_RECORD_CGROUP => Record::Cgroup {
            id: CgroupId(reader.u64()?),
            path: reader.c_string(),
        },
        PERF_RECORD_KSYMBOL => Record::KernelSymbol,
        _ => Record::Other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, misc: u32, words: &[u64]) -> Vec<u8> {
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + 8 * words.len() as u64) << 48;
        [header]
            .iter()
            .chain(words)
            .flat_map(|word| word.to_le_bytes())
            .collect()
    }

    #[test]
    fn fields_after_registers_and_stack_copies_are_found() {
        let fields = PERF_SAMPLE_IP
            | PERF_SAMPLE_TIME
            | PERF_SAMPLE_CALLCHAIN
            | PERF_SAMPLE_REGS_USER
            | PERF_SAMPLE_STACK_USER;
        let attr = Attr {
            regs_user: 0b101,
            ..Attr::default()
        }
        .sampling(fields | PERF_SAMPLE_WEIGHT_STRUCT | PERF_SAMPLE_CGROUP);
        let bytes = record(
            PERF_RECORD_SAMPLE,
            1,
            &[0x40, 99, 1, 0x41, 2, 7, 7, 8, 7, 8, 5 << 32 | 300, 12],
        );
        let Some(Record::Sample(sample)) = parse(&attr, &bytes) else {
            panic!()
        };
        assert_eq!(
            (sample.ip, sample.weight, sample.cgroup, sample.mode),
            (0x40, 300, Some(CgroupId(12)), CpuMode::Kernel)
        );
        assert_eq!(
            (time(&attr, &bytes), sample.callchain.get(0)),
            (Some(99), Some(0x41))
        );
        assert!((0..bytes.len()).all(|cut| parse(&attr, &bytes[..cut]).is_none()));
    }

    #[test]
    fn a_preempting_switch_out_names_the_incoming_task() {
        let attr = Attr::default()
            .with(&[Flag::SampleIdAll])
            .sampling(PERF_SAMPLE_TID | PERF_SAMPLE_CPU);
        let misc = PERF_RECORD_MISC_SWITCH_OUT | PERF_RECORD_MISC_SWITCH_OUT_PREEMPT;
        let bytes = record(
            PERF_RECORD_SWITCH_CPU_WIDE,
            misc,
            &[6 << 32 | 5, 9 << 32 | 9, 3],
        );
        assert_eq!(
            parse(&attr, &bytes),
            Some(Record::Switch {
                cpu: Some(CpuId(3)),
                running: Some(Task { pid: 5, tid: 6 }),
                before: Some(Task { pid: 9, tid: 9 })
            })
        );
    }

    #[test]
    fn the_quick_readers_agree_with_the_parser_on_any_bytes() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..50_000 {
            let mut attr = Attr {
                sample_type: rng.u64(..1 << 25),
                read_format: rng.u64(..32),
                flags: rng.u64(..),
                ..Attr::default()
            };
            attr.sample_type &= !u64::from(if rng.bool() {
                PERF_SAMPLE_ID
            } else {
                PERF_SAMPLE_IDENTIFIER
            });
            let words: Vec<_> = (0..rng.usize(..40))
                .map(|_| {
                    if rng.u8(..8) == 0 {
                        rng.u64(..)
                    } else {
                        rng.u64(..3)
                    }
                })
                .collect();
            let bytes = record(
                if rng.bool() {
                    PERF_RECORD_SAMPLE
                } else {
                    rng.u32(..22)
                },
                rng.u16(..).into(),
                &words,
            );
            let (time, id) = (time(&attr, &bytes), id(&attr, &bytes));
            if let Some(Record::Sample(sample)) = parse(&attr, &bytes) {
                assert_eq!(
                    (time.unwrap_or(0), id.unwrap_or(0)),
                    (sample.time, sample.id)
                );
            }
        }
    }
}
