//! Writes what the kernel and the SPE hardware would: perf records and SPE packets.

use perf_event_open_sys::bindings::*;
use pmuscope::model::{Attr, Flag};

pub fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// Text with its closing zero, padded to whole words.
pub fn padded(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

pub fn record(kind: u32, misc: u32, body: &[u8]) -> Vec<u8> {
    [
        &bytes(&[pair(kind, misc | (8 + body.len() as u32) << 16)]),
        body,
    ]
    .concat()
}

/// The fields of a record. An attr says which of them are written.
#[derive(Clone, Default)]
pub struct Fields {
    pub id: u64,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: u32,
    pub ip: u64,
    pub address: u64,
    pub read: Vec<u64>,
    pub callchain: Vec<u64>,
    pub raw: Vec<u8>,
    pub branches: Vec<[u64; 3]>,
    pub weight: u64,
    pub data_source: u64,
    pub cgroup: u64,
}

impl Fields {
    fn those(attr: &Attr, fields: &[(u32, &[u8])]) -> Vec<u8> {
        let mut written = Vec::with_capacity(256);
        for (bit, field) in fields {
            if attr.samples(*bit) {
                written.extend_from_slice(field);
            }
        }
        written
    }

    pub fn sample(&self, attr: &Attr) -> Vec<u8> {
        let counted = |count: usize, words: &[u64]| bytes(&[&[count as u64], words].concat());
        let mut raw = [&[0; 4], &self.raw[..]].concat();
        raw.resize(raw.len().next_multiple_of(8), 0);
        let len = raw.len() as u32 - 4;
        raw[..4].copy_from_slice(&len.to_le_bytes());
        let fields: [(_, &[u8]); 16] = [
            (PERF_SAMPLE_IDENTIFIER, &self.id.to_le_bytes()),
            (PERF_SAMPLE_IP, &self.ip.to_le_bytes()),
            (PERF_SAMPLE_TID, &pair(self.pid, self.tid).to_le_bytes()),
            (PERF_SAMPLE_TIME, &self.time.to_le_bytes()),
            (PERF_SAMPLE_ADDR, &self.address.to_le_bytes()),
            (PERF_SAMPLE_CPU, &pair(self.cpu, 0).to_le_bytes()),
            (PERF_SAMPLE_PERIOD, &1000u64.to_le_bytes()),
            (PERF_SAMPLE_READ, &bytes(&self.read)),
            (
                PERF_SAMPLE_CALLCHAIN,
                &counted(self.callchain.len(), &self.callchain),
            ),
            (PERF_SAMPLE_RAW, &raw),
            (
                PERF_SAMPLE_BRANCH_STACK,
                &counted(self.branches.len(), self.branches.as_flattened()),
            ),
            // As for a kernel thread, there are no registers and no copy of the stack.
            (PERF_SAMPLE_REGS_USER, &[0; 8]),
            (PERF_SAMPLE_STACK_USER, &[0; 8]),
            (PERF_SAMPLE_WEIGHT, &self.weight.to_le_bytes()),
            (PERF_SAMPLE_DATA_SRC, &self.data_source.to_le_bytes()),
            (PERF_SAMPLE_CGROUP, &self.cgroup.to_le_bytes()),
        ];
        record(
            PERF_RECORD_SAMPLE,
            if self.ip >> 63 == 1 {
                PERF_RECORD_MISC_KERNEL
            } else {
                PERF_RECORD_MISC_USER
            },
            &Self::those(attr, &fields),
        )
    }

    /// Any other record, with the trailer that the attr asks for.
    pub fn other(&self, attr: &Attr, kind: u32, misc: u32, body: &[u8]) -> Vec<u8> {
        let fields: [(_, &[u8]); 4] = [
            (PERF_SAMPLE_TID, &pair(self.pid, self.tid).to_le_bytes()),
            (PERF_SAMPLE_TIME, &self.time.to_le_bytes()),
            (PERF_SAMPLE_CPU, &pair(self.cpu, 0).to_le_bytes()),
            (PERF_SAMPLE_IDENTIFIER, &self.id.to_le_bytes()),
        ];
        record(
            kind,
            misc,
            &[
                body,
                &Self::those(
                    attr,
                    if attr.has(Flag::SampleIdAll) {
                        &fields
                    } else {
                        &[]
                    },
                ),
            ]
            .concat(),
        )
    }

    /// This task leaves its CPU to another.
    pub fn switch_to(&self, attr: &Attr, pid: u32, tid: u32) -> Vec<u8> {
        self.other(
            attr,
            PERF_RECORD_SWITCH_CPU_WIDE,
            PERF_RECORD_MISC_SWITCH_OUT,
            &bytes(&[pair(pid, tid)]),
        )
    }
}

/// One SPE record of a load or a store.
#[derive(Clone, Copy, Default)]
pub struct Spe {
    pub pc: u64,
    pub store: bool,
    pub latency: u16,
    pub events: u16,
    pub source: Option<u8>,
    pub address: u64,
    pub context: Option<u32>,
    pub ticks: u64,
}

impl Spe {
    pub const LEN: usize = 64;

    pub fn write(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let mut packet = |header: u8, value: u64| {
            out.push(header);
            out.extend(&value.to_le_bytes()[..1 << (header >> 4 & 3)]);
        };
        packet(0xB0, self.pc | 1 << 63);
        self.context.inspect(|tid| packet(0x65, (*tid).into()));
        packet(0x49, self.store.into());
        packet(0x52, u64::from(self.events) | 0x16);
        packet(0x99, 3);
        packet(0x98, self.latency.into());
        packet(0xB2, self.address);
        packet(0x9A, 1);
        self.source.inspect(|source| packet(0x43, (*source).into()));
        out.resize(start + Self::LEN - 9, 0);
        out.push(0x71);
        out.extend(self.ticks.to_le_bytes());
    }

    pub fn times(&self, count: usize) -> Vec<u8> {
        let mut out = Vec::new();
        (0..count).for_each(|_| self.write(&mut out));
        out
    }
}
