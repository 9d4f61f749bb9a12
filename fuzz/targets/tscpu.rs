//! A TS CPU stream, which gives the same records however it is sliced.
#![no_main]

use pmuscope::decode::tscpu::{Decoder, Record};

fn decode(bytes: &[u8], slice: usize) -> (Vec<(u64, usize, usize)>, u64, u64) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    let mut each = |record: Record| {
        records.push((
            record.pc(),
            record.callers().count(),
            record.events().count(),
        ))
    };
    bytes
        .chunks(slice)
        .for_each(|slice| decoder.push(slice, false, &mut each));
    decoder.end(each);
    (records, decoder.bad_records, decoder.skipped)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| assert_eq!(
    decode(bytes, 1 + bytes.len() % 401),
    decode(bytes, usize::MAX)
));
