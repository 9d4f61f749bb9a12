//! A tracepoint's format, alone or in a recording's tracing data.
#![no_main]

use pmuscope::decode::tracepoint::{Format, recorded};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in recorded(bytes)
        .into_iter()
        .flatten()
        .chain(Format::parse(&String::from_utf8_lossy(bytes)))
    {
        format.field("pid").map(|field| field.read(bytes));
    }
});
