//! An attr, and then one record that it describes.
#![no_main]

use pmuscope::decode::record::{self, Record};
use pmuscope::decode::{data_source, perf_file};

const ATTR_LEN: usize = 128;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((attr, bytes)) = bytes.split_at_checked(ATTR_LEN) else {
        return;
    };
    let Some(attr) = perf_file::attr(attr) else {
        return;
    };
    record::id(&attr, bytes);
    record::cpu(&attr, bytes);
    let time = record::time(&attr, bytes);
    if let Some(Record::Sample(sample)) = record::parse(&attr, bytes) {
        assert_eq!(time.unwrap_or(0), sample.time);
        data_source::access(sample.data_source.unwrap_or(0), sample.weight);
    }
});
