//! A recording, through the whole pipeline and every exporter.
#![no_main]

use std::sync::Arc;

use pmuscope::config::Config;
use pmuscope::export::cachelines::{self, Addresses};
use pmuscope::export::{folded, page, pprof, prometheus, table};
use pmuscope::model::{Labels, Snapshot};
use pmuscope::sample::Replay;
use pmuscope::series::report_recording;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    let paths = [root.path().join("perf.data")];
    std::fs::write(&paths[0], bytes).unwrap();
    let config = Config::default();
    let replay = Replay {
        paths: &paths,
        config: &config,
        top: None,
        symfs: root.path().into(),
        symbols: "none".parse().ok(),
        firmware: None,
        cachelines: bytes.len().is_multiple_of(3),
    };
    let Ok(replayed) = replay.run() else {
        return;
    };
    let mut reports = Vec::new();
    for one in replayed.runs {
        let (lines, contention) = (&one.run.contended_lines, one.run.method.contention);
        cachelines::write(&mut std::io::sink(), lines, contention, Addresses::Shown).unwrap();
        reports.push(report_recording(&one.name, &one.settings, &config, one.run));
    }
    let snapshot = Arc::new(Snapshot::new(Labels::default(), &reports));
    table::write(&mut std::io::sink(), &snapshot).unwrap();
    prometheus::write(&mut std::io::sink(), &snapshot, prometheus::Format::Protobuf).unwrap();
    pprof::write(&mut std::io::sink(), &snapshot.profiles, "/").unwrap();
    folded::write(&mut std::io::sink(), &snapshot.profiles, "/").unwrap();
    for profile in &snapshot.profiles {
        page::flames(profile);
        page::Stacks::of(profile);
    }
});
