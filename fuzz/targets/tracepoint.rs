//! A tracepoint's format, alone or in a recording's tracing data.
#![no_main]

use pmuscope::decode::tracepoint::{Format, recorded};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut formats = recorded(bytes).unwrap_or_default();
    formats.extend(Format::parse(&String::from_utf8_lossy(bytes)));
    for format in formats {
        if let Some(field) = format.field("pid") {
            field.read(bytes);
        }
    }
});
