//! A pprof or folded profile, compared with itself and written as `diff` writes it.
#![no_main]

use std::io::sink;

use pmuscope::decode::{folded, pprof};
use pmuscope::export::{comparison, page};
use pmuscope::history::{Comparison, Normalization, Verdict};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parsed = [
        pprof::parse(bytes),
        folded::parse(&String::from_utf8_lossy(bytes)),
    ];
    for profile in parsed.into_iter().flatten() {
        let Ok(compared) = Comparison::new(profile.clone(), profile, Normalization::Share) else {
            continue;
        };
        let mut changes = compared.changes.iter();
        assert!(changes.all(|change| change.verdict == Verdict::Noise));
        comparison::write_table(&mut sink(), &compared, 10).unwrap();
        page::write_standalone(&mut sink(), "", &page::Stacks::of_comparison(&compared)).unwrap();
    }
});
