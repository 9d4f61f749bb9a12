//! The records of an Ascend NPU's task-scheduler CPU. A stream may start, end and be cut anywhere.

use super::Reader;

const MAGIC: [u8; 4] = [0xAB; 4];
const LAST_EVENT: u64 = 0xEC;
pub const CYCLES: u8 = 0x11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Layout {
    len: usize,
    /// The width of an address.
    word: usize,
    pc: usize,
    events: usize,
}

const STANDARD: Layout = Layout {
    len: 304,
    word: 8,
    pc: 176,
    events: 192,
};
const MDC: Layout = Layout {
    len: 184,
    word: 4,
    pc: 92,
    events: 104,
};

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    layout: Layout,
    bytes: &'a [u8],
}

impl Record<'_> {
    fn address(&self, at: usize) -> u64 {
        self.bytes[at..at + self.layout.word]
            .iter()
            .rev()
            .fold(0, |value, byte| value << 8 | u64::from(*byte))
    }

    pub fn pc(&self) -> u64 {
        self.address(self.layout.pc)
    }

    /// Return addresses, the innermost first. Without its zeros, the backtrace is pairs of a frame pointer and one.
    pub fn callers(&self) -> impl Iterator<Item = u64> {
        (0..20)
            .map(|index| self.address(8 + index * self.layout.word))
            .filter(|word| *word != 0)
            .skip(1)
            .step_by(2)
    }

    fn pairs(&self) -> impl Iterator<Item = (u64, u64)> {
        let mut reader = Reader::at(self.bytes, self.layout.events);
        std::iter::from_fn(move || reader.u64().zip(reader.u64()))
    }

    /// Event codes and their counts since the record before.
    pub fn events(&self) -> impl Iterator<Item = (u8, u64)> {
        self.pairs()
            .filter(|pair| *pair != (0, 0))
            .map(|(code, count)| (code as u8, count))
    }

    fn is_sound(&self) -> bool {
        self.pairs().all(|(code, _)| code <= LAST_EVENT)
    }
}

#[derive(Debug, Default)]
pub struct Decoder {
    pending: Vec<u8>,
    layout: Option<Layout>,
    /// Whole records with an event code that does not exist.
    pub bad_records: u64,
    /// Bytes outside any whole record.
    pub skipped: u64,
}

enum Step {
    Take(Layout),
    Skip,
    Wait,
}

impl Decoder {
    /// Judges bytes that start with the magic word. `idle` means that no more are expected for now.
    fn judge(&self, bytes: &[u8], idle: bool) -> Step {
        let followed = |layout: &Layout| {
            bytes
                .get(layout.len..)
                .is_some_and(|rest| rest.starts_with(&MAGIC))
        };
        let sound = |layout: &Layout| {
            bytes.get(..layout.len).is_some_and(|bytes| {
                Record {
                    layout: *layout,
                    bytes,
                }
                .is_sound()
            })
        };
        // The next record's magic word gives the length. A standard record has its timestamp where an MDC record ends.
        if let Some(layout) = [MDC, STANDARD].into_iter().find(followed) {
            return if layout == STANDARD
                && self.layout == Some(MDC)
                && !sound(&STANDARD)
                && sound(&MDC)
            {
                Step::Take(MDC)
            } else {
                Step::Take(layout)
            };
        }
        let undecided = bytes.len() < STANDARD.len + MAGIC.len();
        let alone = match self.layout {
            Some(layout) => Some(layout).filter(sound),
            // Where an MDC record has its first event, the start of a standard one has zeros or addresses.
            None => [STANDARD, MDC].into_iter().filter(sound).find(|layout| {
                Record {
                    layout: *layout,
                    bytes: &bytes[..layout.len],
                }
                .events()
                .any(|(code, _)| code != 0)
            }),
        };
        match alone {
            _ if undecided && !idle => Step::Wait,
            Some(layout)
                if !bytes[MAGIC.len()..layout.len]
                    .windows(MAGIC.len())
                    .any(|window| window == MAGIC) =>
            {
                Step::Take(layout)
            }
            _ if undecided => Step::Wait,
            _ => Step::Skip,
        }
    }

    /// Takes in more of the stream. Its last record is held back until the next one, or `idle`, shows where it ends.
    pub fn push(&mut self, more: &[u8], idle: bool, mut each: impl FnMut(Record)) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(more);
        let mut rest = &pending[..];
        while rest.len() >= MAGIC.len() {
            match if rest.starts_with(&MAGIC) {
                self.judge(rest, idle)
            } else {
                Step::Skip
            } {
                Step::Wait => break,
                Step::Skip => (rest, self.skipped) = (&rest[1..], self.skipped + 1),
                Step::Take(layout) => {
                    let record = Record {
                        layout,
                        bytes: &rest[..layout.len],
                    };
                    if record.is_sound() {
                        self.layout = Some(layout);
                        each(record);
                    } else {
                        self.bad_records += 1;
                    }
                    rest = &rest[layout.len..];
                }
            }
        }
        self.pending = rest.to_vec();
    }

    /// Ends the stream, or a stretch of it that the next does not continue.
    pub fn end(&mut self, each: impl FnMut(Record)) {
        self.push(&[], true, each);
        let rest = std::mem::take(&mut self.pending);
        let whole = rest.starts_with(&MAGIC)
            && self
                .layout
                .map_or([MDC.len, STANDARD.len].contains(&rest.len()), |layout| {
                    layout.len == rest.len()
                });
        if whole {
            self.bad_records += 1
        } else {
            self.skipped += rest.len() as u64
        }
    }
}

/// Runs of event names, by the code of the first.
const NAMES: [(u8, &str); 14] = [
    (
        0x00,
        "SW_INCR L1I_CACHE_REFILL L1I_TLB_REFILL L1D_CACHE_REFILL L1D_CACHE L1D_TLB_REFILL LD_RETIRED ST_RETIRED INST_RETIRED",
    ),
    (
        0x09,
        "EXC_TAKEN EXC_RETURN CID_WRITE_RETIRED PC_WRITE_RETIRED BR_IMMED_RETIRED BR_RETURN_RETIRED UNALIGNED_LDST_RETIRED",
    ),
    (
        0x10,
        "BR_MIS_PRED CPU_CYCLES BR_PRED MEM_ACCESS L1I_CACHE L1D_CACHE_WB - - - BUS_ACCESS MEMORY_ERROR INST_SPEC",
    ),
    (
        0x1C,
        "TTBR_WRITE_RETIRED BUS_CYCLES CHAIN - - BR_RETIRED BR__MIS_PRED_RETIRED STALL_FRONTEND STALL_BACKEND L1D_TLB L1I_TLB",
    ),
    (
        0x34,
        "DTLB_WALK ITLB_WALK LL_CACHE_RD LL_CACHE_MISS_RD REMOTE_ACCESS_RD",
    ),
    (
        0x40,
        "L1D_CACHE_LD L1D_CACHE_ST L1D_CACHE_REFILL_LD L1D_CACHE_REFILL_ST L1D_CACHE_REFILL_INNER L1D_CACHE_REFILL_OUTER",
    ),
    (
        0x60,
        "BUS_ACCESS_LD BUS_ACCESS_ST - - - - MEM_ACCESS_LD MEM_ACCESS_ST",
    ),
    (
        0x70,
        "LD_SPEC ST_SPEC LDST_SPEC DP_SPEC ASE_SPEC VFP_SPEC PC_WRITE_SPEC CRYPTO_SPEC BR_IMMED_SPEC BR_RETURN_SPEC",
    ),
    (0x7A, "BR_INDIRECT_SPEC"),
    (0x86, "EXC_IRQ EXC_FIQ"),
    (
        0xC2,
        "L1D_CACHE_REFILL_PREFETCH - L1D_WS_MODE_ENTRY L1D_WS_MODE PREDECODE_ERROR - - BR_COND_PRED BR_INDIRECT_MIS_PRED",
    ),
    (
        0xCB,
        "BR_INDIRECT_ADDR_MIS_PRED BR_COND_MIS_PRED BR_INDIRECT_ADDR_PRED BR_RETURN_ADDR_PRED BR_RETURN_ADDR_MIS_PRED",
    ),
    (
        0xE1,
        "STALL_FRONTEND_CACHE STALL_FRONTEND_TLB STALL_FRONTEND_PDERR STALL_BACKEND_ILOCK STALL_BACKEND_ILOCK_AGU STALL_BACKEND_ILOCK_FPU",
    ),
    (
        0xE7,
        "STALL_BACKEND_LD STALL_BACKEND_ST STALL_BACKEND_LD_CACHE STALL_BACKEND_LD_TLB STALL_BACKEND_ST_STB STALL_BACKEND_ST_TLB",
    ),
];

/// The vendor's name, else the code in hex.
pub fn event_name(code: u8) -> String {
    let name = NAMES
        .iter()
        .find_map(|(first, names)| names.split(' ').nth(code.checked_sub(*first)?.into()));
    name.filter(|name| *name != "-")
        .map_or_else(|| format!("{code:#x}"), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(layout: Layout, pc: u32, code: u64, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; layout.len];
        bytes[..4].copy_from_slice(&MAGIC);
        (bytes[8], bytes[8 + 2 * layout.word]) = (0xF0, 0x44);
        bytes[layout.pc..][..4].copy_from_slice(&pc.to_le_bytes());
        bytes[layout.events..][..16]
            .copy_from_slice(&[code.to_le_bytes(), count.to_le_bytes()].concat());
        bytes
    }

    /// The sum of the counts, the bad records and the skipped bytes.
    fn totals(mut stream: &[u8], mut len: impl FnMut() -> usize) -> (u64, u64, u64) {
        let (mut decoder, mut sum) = (Decoder::default(), 0);
        let mut add = |record: Record| {
            assert_eq!(
                (record.pc(), record.callers().collect::<Vec<_>>()),
                (0x1234, vec![0x44])
            );
            sum += record.events().map(|event| event.1).sum::<u64>();
        };
        while !stream.is_empty() {
            let slice = stream.split_off(..len().min(stream.len())).unwrap();
            decoder.push(slice, slice.len() % 3 == 0, &mut add);
        }
        decoder.end(add);
        (sum, decoder.bad_records, decoder.skipped)
    }

    #[test]
    fn any_slicing_of_a_stream_gives_the_same_totals() {
        let mut rng = fastrand::Rng::with_seed(11);
        for layout in [STANDARD, MDC].repeat(100) {
            let (start, end) = (rng.usize(1..layout.len), rng.usize(1..layout.len));
            let (mut stream, mut expected) = (
                record(layout, 1, 0x11, 9)[start..].to_vec(),
                (0, 0, (layout.len - start + end) as u64),
            );
            for index in 0..20 {
                let (count, bad) = (rng.u64(1..1 << 30), index % 7 == 3);
                stream.extend(record(layout, 0x1234, if bad { 0xED } else { 0x11 }, count));
                if bad {
                    expected.1 += 1
                } else {
                    expected.0 += count
                }
                if index == 12 {
                    stream.extend([7; 33]);
                    expected.2 += 33;
                }
            }
            stream.extend(&record(layout, 1, 0x11, 9)[..end]);
            assert_eq!(totals(&stream, || usize::MAX), expected);
            assert_eq!(totals(&stream, || rng.usize(1..700)), expected);
        }
    }

    #[test]
    fn one_record_alone_is_read_and_a_cut_one_costs_only_itself() {
        for layout in [STANDARD, MDC] {
            let whole = record(layout, 0x1234, 0x11, 5);
            assert_eq!(totals(&whole, || 999), (5, 0, 0));
            assert_eq!(
                totals(&[&whole, &whole[..50], &whole, &whole].concat(), || 2000),
                (15, 0, 50)
            );
        }
    }

    #[test]
    fn events_have_the_vendors_names() {
        let names = [0x08, 0x11, 0x16, 0x1E, 0x26, 0x67, 0xC9, 0xCF, 0xEC, 0xD0]
            .map(event_name)
            .join(" ");
        assert_eq!(
            names,
            "INST_RETIRED CPU_CYCLES 0x16 CHAIN L1I_TLB MEM_ACCESS_ST BR_COND_PRED BR_RETURN_ADDR_MIS_PRED STALL_BACKEND_ST_TLB 0xd0"
        );
    }
}
