//! The parts of a perf.data file that are not kernel records: attrs, features and perf's own records.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings::perf_event_attr;

use super::record::{HEADER_LEN, header};
use super::tracepoint::{self, Format};
use super::{Reader, TimeConversion, Words};
use crate::model::{Attr, CpuId, Map, Text, text};
use crate::syntax::{KernelVersion, number};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const PIPE_HEADER_LEN: u64 = 16;
const MAX_EVENTS: usize = 4096;
/// The size of the first version of `perf_event_attr`, whose `size` field may be 0.
const MIN_ATTR_LEN: usize = 64;
const MAX_BUILD_ID_LEN: usize = 20;

/// The types of the records that perf itself writes.
pub mod kind {
    pub const FIRST: u32 = 64;
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const TIME_CONV: u32 = 79;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// The bits of the header's feature map.
pub mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_ID: u64 = 2;
    pub const HOSTNAME: u64 = 3;
    pub const RELEASE: u64 = 4;
    pub const ARCH: u64 = 6;
    pub const CPUID: u64 = 9;
    pub const EVENT_DESC: u64 = 12;
    pub const PMU_MAPPINGS: u64 = 16;
    pub const PMU_CAPS: u64 = 31;
    pub const READ: [u64; 9] = [
        TRACING_DATA,
        BUILD_ID,
        HOSTNAME,
        RELEASE,
        ARCH,
        CPUID,
        EVENT_DESC,
        PMU_MAPPINGS,
        PMU_CAPS,
    ];
}

/// The `size` field of a `perf_event_attr`.
fn attr_len(bytes: &[u8]) -> Option<usize> {
    Some(Reader::at(bytes, offset_of!(perf_event_attr, size)).u32()? as usize)
}

/// Reads a `perf_event_attr` of any age: the fields that it lacks are zero.
pub fn attr(bytes: &[u8]) -> Option<Attr> {
    let mut reader = Reader(bytes.get(..attr_len(bytes)?.max(MIN_ATTR_LEN))?);
    let mut word = || reader.u64().unwrap_or(0);
    let type_and_size = word();
    let config = word();
    let period = word();
    let sample_type = word();
    let read_format = word();
    let flags = word();
    let wakeup_and_breakpoint_type = word();
    let config1 = word();
    let config2 = word();
    let branch_sample_type = word();
    let regs_user = word();
    let stack_user_and_clockid = word();
    let regs_intr = word();
    let _aux_watermark_and_max_stack = word();
    let _aux_sample_size_and_action = word();
    let _sig_data = word();
    let config3 = word();
    let config4 = word();
    Some(Attr {
        pmu: type_and_size as u32,
        config: [config, config1, config2, config3, config4],
        period,
        sample_type,
        read_format,
        flags,
        wakeup: wakeup_and_breakpoint_type as u32,
        branch_sample_type,
        regs_user,
        stack_user: stack_user_and_clockid as u32,
        clockid: (stack_user_and_clockid >> 32) as i32,
        regs_intr,
    })
}

/// The bytes that follow a record and that its header does not count.
pub fn payload_len(record: &[u8]) -> Option<u64> {
    let (record_kind, _) = header(record)?;
    match record_kind {
        kind::AUXTRACE => Reader::at(record, HEADER_LEN).u64(),
        kind::TRACING_DATA => Reader::at(record, HEADER_LEN).u32().map(u64::from),
        _ => Some(0),
    }
}

/// Which buffer an AUXTRACE record's data came from, and where in that buffer's stream it lay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuxTrace {
    pub offset: u64,
    pub index: u32,
    pub tid: Option<u32>,
    pub cpu: Option<CpuId>,
}

impl AuxTrace {
    pub fn parse(record: &[u8]) -> Option<Self> {
        // perf writes -1 for a buffer that follows no one thread, or no one CPU.
        let known = |value: u32| (value != u32::MAX).then_some(value);
        let mut reader = Reader::at(record, HEADER_LEN);
        let _size = reader.u64()?;
        let offset = reader.u64()?;
        let _reference = reader.u64()?;
        Some(Self {
            offset,
            index: reader.u32()?,
            tid: known(reader.u32()?),
            cpu: known(reader.u32()?).map(CpuId),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub attr: Attr,
    pub name: Option<Text>,
}

/// What a recording says about itself.
#[derive(Debug, Default)]
pub struct Metadata {
    pub events: Vec<Event>,
    /// Event ids to indexes of `events`.
    pub ids: Map<u64, usize>,
    pub build_ids: Map<PathBuf, Vec<u8>>,
    pub hostname: Option<Text>,
    pub release: Option<Text>,
    pub arch: Option<Text>,
    pub pmus: Map<u32, Text>,
    pub time: Option<TimeConversion>,
    /// The kind of AUX data, by perf's number.
    pub aux_kind: Option<u32>,
    /// The attr types of the SPE PMUs.
    pub spe_pmus: Vec<u32>,
    /// By the id that is an attr's `config`.
    pub tracepoints: Map<u64, Format>,
    /// The least period that SPE is meant for, on the CPU where that is most.
    pub spe_min_interval: Option<u64>,
    /// On Arm the id register, and on x86 the vendor, family, model and stepping.
    pub cpuid: Option<Text>,
    midrs: Map<CpuId, u64>,
}

fn string(reader: &mut Reader) -> Option<Text> {
    let len = reader.u32()?;
    Some(text(Reader(reader.take(len as usize)?).c_string()))
}

/// Reads the body of a TIME_CONV record. Older versions of perf end it after `zero`.
fn time_conversion(mut reader: Reader) -> Option<TimeConversion> {
    let mut conversion = TimeConversion {
        shift: reader.u64()? as u32,
        mult: reader.u64()?,
        zero: reader.u64()?,
        short: None,
    };
    if let Some(cycles) = reader.u64()
        && let Some(mask) = reader.u64()
        && let Some([_cap_user_time_zero, cap_user_time_short, ..]) = reader.take(8)
        && *cap_user_time_short != 0
    {
        conversion.short = Some((cycles, mask));
    }
    Some(conversion)
}

impl Metadata {
    pub const AUX_SPE: u32 = 4;

    /// A CPU's own MIDR, else the recording's, else that of the first CPU.
    pub fn midr(&self, cpu: Option<CpuId>) -> Option<u64> {
        let any = self.midrs.iter().min().map(|(_, midr)| *midr);
        cpu.and_then(|cpu| self.midrs.get(&cpu).copied())
            .or_else(|| number(self.cpuid.as_ref()?))
            .or(any)
    }

    pub fn kernel_version(&self) -> Option<KernelVersion> {
        KernelVersion::of(self.release.as_ref()?)
    }

    /// `None` if there are too many.
    pub fn add_event(&mut self, attr: Attr, ids: Words) -> Option<()> {
        let index = self.events.len();
        if index >= MAX_EVENTS {
            return None;
        }
        self.ids.extend(ids.iter().map(|id| (id, index)));
        self.events.push(Event { attr, name: None });
        Some(())
    }

    /// Takes in one of perf's own records. `None` if it is damaged.
    pub fn add_record(&mut self, record: &[u8]) -> Option<()> {
        let mut reader = Reader::at(record, HEADER_LEN);
        let (record_kind, _) = header(record)?;
        match record_kind {
            kind::ATTR => {
                let attr = attr(reader.take(attr_len(reader.0)?)?)?;
                self.add_event(attr, Words::new(reader.0))?;
            }
            kind::BUILD_ID => self.add_build_id(record)?,
            kind::FEATURE => self.add_feature(reader.u64()?, reader.0)?,
            kind::EVENT_UPDATE => {
                const NAME: u64 = 2;
                let update = reader.u64()?;
                let id = reader.u64()?;
                if update == NAME
                    && let Some(index) = self.ids.get(&id)
                {
                    self.events[*index].name = Some(text(reader.c_string()));
                }
            }
            kind::TIME_CONV => self.time = Some(time_conversion(reader)?),
            kind::AUXTRACE_INFO => {
                self.aux_kind = Some(reader.u64()? as u32);
                if self.aux_kind == Some(Self::AUX_SPE) {
                    self.add_spe_info(reader)?;
                }
            }
            _ => {}
        }
        Some(())
    }

    /// The first layout is a PMU type and a flag. The second has a header, then a block for each CPU.
    fn add_spe_info(&mut self, mut reader: Reader) -> Option<()> {
        const FIRST_LAYOUT_WORDS: usize = 2;
        if Words::new(reader.0).0.len() <= FIRST_LAYOUT_WORDS {
            self.spe_pmus.push(reader.u64()? as u32);
            return Some(());
        }
        let mut header = reader;
        let _version = header.u64()?;
        let header_words = header.u64()?;
        reader.words(header_words)?;
        self.spe_pmus.push(header.u64()? as u32);
        let cpu_count = header.u64()?;
        for _ in 0..cpu_count {
            let _magic = reader.u64()?;
            let cpu = CpuId(reader.u64()? as u32);
            let parameter_count = reader.u64()?;
            let mut parameters = reader.words(parameter_count)?.iter();
            self.midrs.insert(cpu, parameters.next()?);
            if let Some(pmu) = parameters.next() {
                self.spe_pmus.push(pmu as u32);
            }
            // perf writes all ones for a CPU without SPE.
            let min_interval = parameters.next().filter(|value| *value != u64::MAX);
            self.spe_min_interval = self.spe_min_interval.max(min_interval);
        }
        Some(())
    }

    /// Each PMU has the names and values of its capabilities, and then its own name.
    fn add_capabilities(&mut self, reader: &mut Reader) -> Option<()> {
        for _ in 0..reader.u32()? {
            let mut min_interval = None;
            for _ in 0..reader.u32()? {
                let name = string(reader)?;
                let value = string(reader)?;
                if &*name == "min_interval" {
                    min_interval = number(&value);
                }
            }
            if string(reader)?.starts_with("arm_spe") {
                self.spe_min_interval = self.spe_min_interval.max(min_interval);
            }
        }
        Some(())
    }

    fn add_build_id(&mut self, record: &[u8]) -> Option<()> {
        /// The flag that says that the byte after the id holds its length.
        const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
        let mut reader = Reader(record);
        let _kind = reader.u32()?;
        let misc = reader.u16()?;
        let _size = reader.u16()?;
        let _pid = reader.u32()?;
        let mut id = reader.take(MAX_BUILD_ID_LEN)?.to_vec();
        let len_and_padding = reader.take(4)?;
        if misc & MISC_BUILD_ID_SIZE != 0 {
            id.truncate(len_and_padding[0].into());
        }
        let path = OsStr::from_bytes(reader.c_string());
        self.build_ids.insert(path.into(), id);
        Some(())
    }

    fn add_event_names(&mut self, reader: &mut Reader) -> Option<()> {
        let event_count = reader.u32()?;
        let attr_len = reader.u32()?;
        for position in 0..event_count as usize {
            reader.take(attr_len as usize)?;
            let id_count = reader.u32()?;
            let name = string(reader)?;
            let first_id = reader.words(id_count.into())?.get(0);
            let index = first_id.and_then(|id| self.ids.get(&id).copied());
            self.events.get_mut(index.unwrap_or(position))?.name = Some(name);
        }
        Some(())
    }

    /// Takes in one feature section. `None` if it is damaged.
    pub fn add_feature(&mut self, id: u64, bytes: &[u8]) -> Option<()> {
        let reader = &mut Reader(bytes);
        match id {
            feature::TRACING_DATA => {
                self.tracepoints = tracepoint::recorded(bytes)?
                    .into_iter()
                    .map(|format| (format.id, format))
                    .collect()
            }
            feature::BUILD_ID => {
                while let Some((_, size)) = header(reader.0) {
                    self.add_build_id(reader.take(size)?)?;
                }
            }
            feature::HOSTNAME => self.hostname = Some(string(reader)?),
            feature::RELEASE => self.release = Some(string(reader)?),
            feature::ARCH => self.arch = Some(string(reader)?),
            feature::CPUID => self.cpuid = Some(string(reader)?),
            feature::PMU_CAPS => self.add_capabilities(reader)?,
            feature::EVENT_DESC => self.add_event_names(reader)?,
            feature::PMU_MAPPINGS => {
                for _ in 0..reader.u32()? {
                    self.pmus.insert(reader.u32()?, string(reader)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_leave_every_id_pointing_at_an_event() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..500 {
            let mut metadata = Metadata::default();
            for _ in 0..40 {
                let mut record = u64::from(rng.u32(64..82)).to_le_bytes().to_vec();
                for _ in 0..rng.usize(..40) {
                    let value = rng.choice([0, 1, 2, 4, 12, 64, u32::MAX]).unwrap();
                    record.extend(value.to_le_bytes());
                }
                metadata.add_record(&record);
                metadata.add_feature(rng.u64(..17), &record[8..]);
            }
            assert!(
                metadata
                    .ids
                    .values()
                    .all(|index| *index < metadata.events.len())
            );
        }
    }
}
