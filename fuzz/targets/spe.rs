//! SPE bytes, which give the same records however they are cut.
#![no_main]

use pmuscope::decode::spe::{Decoder, Record};
use pmuscope::decode::spe_access::Dialect;

fn decode(bytes: &[u8], chunk: usize) -> (Vec<Record>, u64) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    bytes
        .chunks(chunk)
        .for_each(|mut chunk| records.extend(std::iter::from_fn(|| decoder.next(&mut chunk))));
    (records, decoder.damaged)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = decode(bytes, usize::MAX);
    assert_eq!(decode(bytes, 1 + bytes.len() % 97), whole);
    whole
        .0
        .iter()
        .for_each(|record| _ = Dialect::new(Some(0x410F_D0C0), None).access(record));
});
