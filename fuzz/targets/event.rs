//! perf's event syntax, CPU lists and globs.
#![no_main]

use pmuscope::syntax::{CpuList, EventSpec, PathGlob};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(event) = text.parse::<EventSpec>() {
        assert!(!event.label.is_empty());
    }
    let _ = text.parse::<CpuList>();
    if let Ok(glob) = text.parse::<PathGlob>() {
        glob.matches(text);
        glob.descendants();
    }
});
