//! The parts of a perf.data file that are not kernel records: attrs, features and perf's own records.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::record::{HEADER_LEN, header};
use super::tracepoint::{self, Format};
use super::{Reader, TimeConversion, Words};
use crate::model::{Attr, CpuId, Map, Text, text};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const PIPE_HEADER_LEN: u64 = 16;
const MAX_EVENTS: usize = 4096;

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
    pub const READ: [u64; 8] = [
        TRACING_DATA,
        BUILD_ID,
        HOSTNAME,
        RELEASE,
        ARCH,
        CPUID,
        EVENT_DESC,
        PMU_MAPPINGS,
    ];
}

/// Reads a `perf_event_attr` of any age: the fields that it lacks are zero.
pub fn attr(bytes: &[u8]) -> Option<Attr> {
    let size = Reader::at(bytes, 4).u32()? as usize;
    let words = Words::new(bytes.get(..size.max(64))?);
    let word = |index| words.get(index).unwrap_or(0);
    Some(Attr {
        pmu: word(0) as u32,
        config: [1, 7, 8, 16, 17].map(word),
        period: word(2),
        sample_type: word(3),
        read_format: word(4),
        flags: word(5),
        wakeup: word(6) as u32,
        branch_sample_type: word(9),
        regs_user: word(10),
        stack_user: word(11) as u32,
        clockid: (word(11) >> 32) as i32,
        regs_intr: word(12),
    })
}

/// The bytes that follow a record and that its header does not count.
pub fn payload_len(record: &[u8]) -> Option<u64> {
    match header(record)?.0 {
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
        let reader = &mut Reader::at(record, HEADER_LEN + 8);
        let (offset, _reference, index) = (reader.u64()?, reader.u64()?, reader.u32()?);
        let mut known = || {
            reader
                .u32()
                .map(|value| (value != u32::MAX).then_some(value))
        };
        Some(Self {
            offset,
            index,
            tid: known()?,
            cpu: known()?.map(CpuId),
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
    cpuid: Option<u64>,
    midrs: Map<CpuId, u64>,
}

fn string(reader: &mut Reader) -> Option<Text> {
    let len = reader.u32()?;
    Some(text(Reader(reader.take(len as usize)?).c_string()))
}

impl Metadata {
    pub const AUX_SPE: u32 = 4;

    pub fn midr(&self, cpu: Option<CpuId>) -> Option<u64> {
        let any = self.midrs.iter().min().map(|(_, midr)| *midr);
        cpu.and_then(|cpu| self.midrs.get(&cpu).copied())
            .or(self.cpuid)
            .or(any)
    }

    pub fn add_event(&mut self, attr: Attr, ids: Words) -> Option<()> {
        let index = Some(self.events.len()).filter(|index| *index < MAX_EVENTS)?;
        self.ids.extend(ids.iter().map(|id| (id, index)));
        self.events.push(Event { attr, name: None });
        Some(())
    }

    /// Takes in one of perf's own records. `None` if it is damaged.
    pub fn add_record(&mut self, record: &[u8]) -> Option<()> {
        let mut reader = Reader::at(record, HEADER_LEN);
        match header(record)?.0 {
            kind::ATTR => {
                let size = Reader::at(reader.0, 4).u32()?;
                self.add_event(attr(reader.take(size as usize)?)?, Words::new(reader.0))?;
            }
            kind::BUILD_ID => self.add_build_id(record)?,
            kind::FEATURE => self.add_feature(reader.u64()?, reader.0)?,
            kind::EVENT_UPDATE => {
                const NAME: u64 = 2;
                if let (NAME, Some(index)) = (reader.u64()?, self.ids.get(&reader.u64()?)) {
                    self.events[*index].name = Some(text(reader.c_string()));
                }
            }
            kind::TIME_CONV => {
                let words = Words::new(reader.0);
                let short = words.get(5).is_some_and(|caps| caps >> 8 & 0xff != 0);
                let short = words.get(3).zip(words.get(4)).filter(|_| short);
                self.time = Some(TimeConversion {
                    shift: words.get(0)? as u32,
                    mult: words.get(1)?,
                    zero: words.get(2)?,
                    short,
                });
            }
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
        let words = Words::new(reader.0);
        if words.0.len() <= 2 {
            self.spe_pmus.push(words.get(0)? as u32);
            return Some(());
        }
        reader.words(words.get(1)?)?;
        self.spe_pmus.push(words.get(2)? as u32);
        for _ in 0..words.get(3)? {
            let (_magic, cpu, count) = (reader.u64()?, reader.u64()?, reader.u64()?);
            let parameters = reader.words(count)?;
            self.midrs.insert(CpuId(cpu as u32), parameters.get(0)?);
            self.spe_pmus
                .extend(parameters.get(1).map(|pmu| pmu as u32));
        }
        Some(())
    }

    fn add_build_id(&mut self, record: &[u8]) -> Option<()> {
        const SIZED: u16 = 1 << 15;
        let reader = &mut Reader::at(record, 4);
        let (misc, _size, _pid, id) = (
            reader.u16()?,
            reader.u16()?,
            reader.u32()?,
            reader.take(24)?,
        );
        let len = if misc & SIZED != 0 {
            usize::from(id[20]).min(20)
        } else {
            20
        };
        self.build_ids.insert(
            OsStr::from_bytes(reader.c_string()).into(),
            id[..len].to_vec(),
        );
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
            feature::CPUID => self.cpuid = crate::syntax::number(&string(reader)?),
            feature::EVENT_DESC => {
                let (count, attr_size) = (reader.u32()?, reader.u32()?);
                for index in 0..count as usize {
                    reader.take(attr_size as usize)?;
                    let (id_count, name) = (reader.u32()?, string(reader)?);
                    let by_id = reader
                        .words(id_count.into())?
                        .get(0)
                        .and_then(|id| self.ids.get(&id).copied());
                    self.events.get_mut(by_id.unwrap_or(index))?.name = Some(name);
                }
            }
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
                (0..rng.usize(..40)).for_each(|_| {
                    record.extend(
                        rng.choice([0, 1, 2, 4, 12, 64, u32::MAX])
                            .unwrap()
                            .to_le_bytes(),
                    )
                });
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
