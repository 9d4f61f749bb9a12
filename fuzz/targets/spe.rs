//! SPE bytes, which give the same records however they are cut.
#![no_main]

use pmuscope::decode::spe::{Decoder, Record};
use pmuscope::decode::spe_access::Dialect;

const NEOVERSE_N1: u64 = 0x410F_D0C0;

/// The whole records, and the number of damaged ones.
fn decode(bytes: &[u8], chunk_len: usize) -> (Vec<Record>, u64) {
    let mut decoder = Decoder::default();
    let mut records = Vec::new();
    for mut chunk in bytes.chunks(chunk_len) {
        while let Some(record) = decoder.next(&mut chunk) {
            records.push(record);
        }
    }
    (records, decoder.damaged)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (records, damaged) = decode(bytes, usize::MAX);
    let dialect = Dialect::new(Some(NEOVERSE_N1), None);
    for record in &records {
        dialect.access(record);
    }
    assert_eq!(decode(bytes, 1 + bytes.len() % 97), (records, damaged));
});
