//! A TS CPU stream, which gives the same records however it is sliced.
#![no_main]

use pmuscope::decode::tscpu::{Decoder, Record};

#[derive(Debug, PartialEq)]
struct Sample {
    pc: u64,
    callers: Vec<u64>,
    events: Vec<(u8, u64)>,
}

#[derive(Debug, PartialEq)]
struct Decoded {
    samples: Vec<Sample>,
    bad_records: u64,
    skipped_bytes: u64,
}

fn decode(bytes: &[u8], slice_len: usize) -> Decoded {
    let mut decoder = Decoder::default();
    let mut samples = Vec::new();
    let mut add = |record: Record| {
        samples.push(Sample {
            pc: record.pc(),
            callers: record.callers().collect(),
            events: record.events().collect(),
        });
    };
    for slice in bytes.chunks(slice_len) {
        decoder.push(slice, false, &mut add);
    }
    decoder.end(add);
    Decoded {
        samples,
        bad_records: decoder.bad_records,
        skipped_bytes: decoder.skipped,
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = decode(bytes, usize::MAX);
    assert_eq!(decode(bytes, 1 + bytes.len() % 401), whole);
});
