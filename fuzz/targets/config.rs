//! A config file with its variables, and a web config file. Each is read, or refused with a reason.
#![no_main]

use pmuscope::config::{Config, Web};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    if let Err(reason) = Config::load(Some(file.path())) {
        assert!(!reason.is_empty());
    }
    if let Err(reason) = Web::load(file.path()) {
        assert!(!reason.is_empty());
    }
});
