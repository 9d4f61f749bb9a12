//! A config file, with its variables.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    assert!(
        pmuscope::config::Config::load(Some(file.path()))
            .err()
            .is_none_or(|reason| !reason.is_empty())
    );
});
