//! perf's event syntax, CPU lists and globs.
#![no_main]

use pmuscope::syntax::{CpuList, EventSpec, PathGlob};

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(
        text.parse::<EventSpec>()
            .ok()
            .is_none_or(|event| !event.label.is_empty())
    );
    let _ = (
        text.parse::<CpuList>(),
        text.parse::<PathGlob>().map(|glob| glob.matches(text)),
    );
});
