//! The records that the kernel writes to a ring, and perf to a file.

mod trim;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings::*;

pub use self::trim::append_trimmed;
use super::{Reader, Words};
use crate::model::{Attr, CgroupId, CpuId, Device, FileId, Flag, Inode, Mapping, Pid};

pub const HEADER_LEN: usize = 8;
const WORD_LEN: usize = 8;
/// From, to and flags.
const WORDS_IN_BRANCH: u64 = 3;
const MAX_BUILD_ID_LEN: u8 = 20;

/// The type and the whole size from a record's header.
#[inline]
pub fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    let word = Reader(bytes).u64()?;
    Some((word as u32, (word >> 48) as usize))
}

#[inline]
pub fn is_sample(bytes: &[u8]) -> bool {
    matches!(header(bytes), Some((PERF_RECORD_SAMPLE, _)))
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
    /// The user registers that the attr names. A kernel thread has none.
    pub registers: Words<'a>,
    pub is_32_bit: bool,
    /// As much of the top of the user stack as could be copied.
    pub stack: &'a [u8],
    /// All the room for that copy.
    pub stack_room: &'a [u8],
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
    /// The kernel has stopped the event with this id, since it sampled too often.
    Throttle {
        time: u64,
        id: u64,
    },
    Unthrottle {
        time: u64,
    },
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

const TRAILER_FIELDS: u32 = PERF_SAMPLE_TID
    | PERF_SAMPLE_TIME
    | PERF_SAMPLE_ID
    | PERF_SAMPLE_STREAM_ID
    | PERF_SAMPLE_CPU
    | PERF_SAMPLE_IDENTIFIER;

/// How many of these one-word fields the attr asks for.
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
    if !attr.has(Flag::SampleIdAll) {
        return Some(trailer);
    }
    let start = bytes
        .len()
        .checked_sub(WORD_LEN * words_of(attr, TRAILER_FIELDS))?;
    let reader = &mut Reader::at(bytes, start);
    if attr.samples(PERF_SAMPLE_TID) {
        trailer.task = Some(Task::read(reader)?);
    }
    if attr.samples(PERF_SAMPLE_TIME) {
        trailer.time = Some(reader.u64()?);
    }
    reader.take(WORD_LEN * words_of(attr, PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID))?;
    if attr.samples(PERF_SAMPLE_CPU) {
        trailer.cpu = Some(CpuId(reader.u32()?));
    }
    Some(trailer)
}

/// The word of a sample that follows these fields.
#[inline]
fn word_after(attr: &Attr, bytes: &[u8], fields: u32) -> Option<u64> {
    Words::new(bytes).get(HEADER_LEN / WORD_LEN + words_of(attr, fields))
}

/// A record's time, without parsing the rest.
#[inline]
pub fn time(attr: &Attr, bytes: &[u8]) -> Option<u64> {
    let (kind, _) = header(bytes)?;
    if kind != PERF_RECORD_SAMPLE {
        return trailer(attr, bytes)?.time;
    }
    if !attr.samples(PERF_SAMPLE_TIME) {
        return None;
    }
    word_after(
        attr,
        bytes,
        PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID,
    )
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
    // `IDENTIFIER` is the first word of a sample and the last of a trailer. `ID` lies among other fields.
    let (before_in_sample, after_in_trailer) = if attr.samples(PERF_SAMPLE_IDENTIFIER) {
        (0, 0)
    } else if attr.samples(PERF_SAMPLE_ID) {
        (
            PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_ADDR,
            PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU,
        )
    } else {
        return None;
    };
    let (kind, _) = header(bytes)?;
    if kind == PERF_RECORD_SAMPLE {
        return word_after(attr, bytes, before_in_sample);
    }
    if !attr.has(Flag::SampleIdAll) {
        return None;
    }
    let words = Words::new(bytes);
    words.get(
        words
            .0
            .len()
            .checked_sub(1 + words_of(attr, after_in_trailer))?,
    )
}

#[inline]
fn read_values<'a>(attr: &Attr, reader: &mut Reader<'a>) -> Option<Words<'a>> {
    let count = |bits: u32| u64::from((attr.read_format & u64::from(bits)).count_ones());
    let time_words = count(PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING);
    let words_per_event = 1 + count(PERF_FORMAT_ID | PERF_FORMAT_LOST);
    let value_words = if count(PERF_FORMAT_GROUP) == 1 {
        // The first word is the number of events.
        let events = reader.clone().u64()?;
        events.checked_mul(words_per_event)?.checked_add(1)?
    } else {
        words_per_event
    };
    reader.words(value_words.checked_add(time_words)?)
}

#[inline]
fn branches<'a>(attr: &Attr, reader: &mut Reader<'a>) -> Option<Words<'a>> {
    let has = |bit: u32| attr.branch_sample_type & u64::from(bit) != 0;
    let count = reader.u64()?;
    if has(PERF_SAMPLE_BRANCH_HW_INDEX) {
        reader.u64()?;
    }
    let branches = reader.words(count.checked_mul(WORDS_IN_BRANCH)?)?;
    if has(PERF_SAMPLE_BRANCH_COUNTERS) {
        reader.words(count)?;
    }
    Some(branches)
}

#[inline]
fn registers<'a>(reader: &mut Reader<'a>, mask: u64) -> Option<Words<'a>> {
    let present = reader.u64()? != 0;
    reader.words(if present { mask.count_ones().into() } else { 0 })
}

/// Parses a whole record that is a sample, into a blank one. That is too large to be moved for each of millions.
#[inline]
pub fn read_sample<'a>(attr: &Attr, bytes: &'a [u8], sample: &mut Sample<'a>) -> Option<()> {
    let reader = &mut Reader(bytes);
    let (_kind, misc, _size) = (reader.u32()?, reader.u16()?, reader.u16()?);
    sample.mode = CpuMode::of(misc.into());
    sample.period = 1;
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
        sample.branches = branches(attr, reader)?;
    }
    if attr.samples(PERF_SAMPLE_REGS_USER) {
        sample.is_32_bit = reader.clone().u64()? == u64::from(PERF_SAMPLE_REGS_ABI_32);
        sample.registers = registers(reader, attr.regs_user)?;
    }
    let stack_len = field(attr, reader, PERF_SAMPLE_STACK_USER)?;
    if stack_len > 0 {
        sample.stack_room = reader.take(usize::try_from(stack_len).ok()?)?;
        let filled = reader.u64()?.min(stack_len);
        sample.stack = &sample.stack_room[..filled as usize];
    }
    // Of the weight struct, the first 32 bits are the load's latency.
    sample.weight = field(attr, reader, PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT)?;
    if attr.samples(PERF_SAMPLE_WEIGHT_STRUCT) {
        sample.weight &= u64::from(u32::MAX);
    }
    if attr.samples(PERF_SAMPLE_DATA_SRC) {
        sample.data_source = Some(reader.u64()?);
    }
    field(attr, reader, PERF_SAMPLE_TRANSACTION)?;
    if attr.samples(PERF_SAMPLE_REGS_INTR) {
        registers(reader, attr.regs_intr)?;
    }
    sample.physical = field(attr, reader, PERF_SAMPLE_PHYS_ADDR)?;
    if attr.samples(PERF_SAMPLE_CGROUP) {
        sample.cgroup = Some(CgroupId(reader.u64()?));
    }
    Some(())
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

/// Reads the union in an MMAP2 record: a build id with its length, or a device, an inode and its generation.
fn file_id(misc: u32, reader: &mut Reader) -> Option<FileId> {
    let union = reader.take(24)?;
    // Some kernels leave the build-id flag set for all events once one has asked for it, so the length is checked too.
    if misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0
        && let [len @ 1..=MAX_BUILD_ID_LEN, 0, 0, 0, build_id @ ..] = union
    {
        return Some(FileId::Build(build_id[..usize::from(*len)].to_vec()));
    }
    inode(&mut Reader(union)).map(FileId::Inode)
}

fn mmap<'a>(kind: u32, misc: u32, reader: &mut Reader) -> Option<Record<'a>> {
    let pid = Task::read(reader)?.pid;
    let start = reader.u64()?;
    let len = reader.u64()?;
    let offset = reader.u64()?;
    let mut file = FileId::Unknown;
    if kind == PERF_RECORD_MMAP2 {
        file = file_id(misc, reader)?;
        let _protection_and_flags = reader.u64()?;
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

fn fork_or_exit<'a>(kind: u32, reader: &mut Reader) -> Option<Record<'a>> {
    let pid = reader.u32()?;
    let parent_pid = reader.u32()?;
    let tid = reader.u32()?;
    let parent_tid = reader.u32()?;
    let child = Task { pid, tid };
    if kind == PERF_RECORD_EXIT {
        return Some(Record::Exit(child));
    }
    let parent = Task {
        pid: parent_pid,
        tid: parent_tid,
    };
    Some(Record::Fork { child, parent })
}

/// The trailer names the task that wrote the record. The body, if there is one, names the other side of the switch.
#[inline]
fn switch<'a>(kind: u32, misc: u32, reader: &mut Reader, trailer: Trailer) -> Option<Record<'a>> {
    let other = match kind {
        PERF_RECORD_SWITCH => None,
        _ => Some(Task::read(reader)?),
    };
    let cpu = trailer.cpu;
    Some(if kind == PERF_RECORD_ITRACE_START {
        Record::Switch {
            cpu,
            before: other,
            running: other,
        }
    } else if misc & PERF_RECORD_MISC_SWITCH_OUT != 0 {
        Record::Switch {
            cpu,
            before: trailer.task,
            running: other,
        }
    } else {
        Record::Switch {
            cpu,
            before: other,
            running: trailer.task,
        }
    })
}

/// Parses one whole record, written by an event with this attr. `None` if it is too short for its fields.
#[inline]
pub fn parse<'a>(attr: &Attr, bytes: &'a [u8]) -> Option<Record<'a>> {
    let reader = &mut Reader(bytes);
    let kind = reader.u32()?;
    let misc = u32::from(reader.u16()?);
    let _size = reader.u16()?;
    Some(match kind {
        PERF_RECORD_SAMPLE => {
            let mut sample = Sample::default();
            read_sample(attr, bytes, &mut sample)?;
            Record::Sample(sample)
        }
        PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => mmap(kind, misc, reader)?,
        PERF_RECORD_COMM => Record::Comm {
            task: Task::read(reader)?,
            name: reader.c_string(),
            exec: misc & PERF_RECORD_MISC_COMM_EXEC != 0,
        },
        PERF_RECORD_FORK | PERF_RECORD_EXIT => fork_or_exit(kind, reader)?,
        PERF_RECORD_LOST => {
            let _id = reader.u64()?;
            Record::Lost(reader.u64()?)
        }
        PERF_RECORD_LOST_SAMPLES => Record::LostSamples(reader.u64()?),
        PERF_RECORD_THROTTLE => Record::Throttle {
            time: reader.u64()?,
            id: reader.u64()?,
        },
        PERF_RECORD_UNTHROTTLE => Record::Unthrottle {
            time: reader.u64()?,
        },
        PERF_RECORD_AUX => Record::Aux {
            offset: reader.u64()?,
            size: reader.u64()?,
            flags: reader.u64()?,
        },
        PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE | PERF_RECORD_ITRACE_START => {
            switch(kind, misc, reader, trailer(attr, bytes)?)?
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
mod tests;
