//! A recording, through the whole pipeline and every exporter.
#![no_main]

use std::sync::Arc;

use pmuscope::config::Config;
use pmuscope::export::{folded, page, pprof, prometheus, table};
use pmuscope::model::{Labels, Snapshot};
use pmuscope::sample::Replay;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = tempfile::tempdir().unwrap();
    let paths = [root.path().join("perf.data")];
    std::fs::write(&paths[0], bytes).unwrap();
    let (config, symfs, cachelines) = (
        &Config::default(),
        root.path().into(),
        bytes.len().is_multiple_of(3),
    );
    let symbols = "none".parse().ok();
    let Ok(replayed) = Replay {
        paths: &paths,
        config,
        top: None,
        symfs,
        symbols,
        firmware: None,
        cachelines,
    }
    .run() else {
        return;
    };
    let snapshot = Arc::new(Snapshot::new(Labels::default(), &replayed.reports));
    table::write(&mut std::io::sink(), &snapshot).unwrap();
    table::write_cachelines(&mut std::io::sink(), &replayed.lines).unwrap();
    prometheus::encode(&snapshot, prometheus::Format::Protobuf, false).unwrap();
    pprof::encode(&snapshot.profiles, "/").unwrap();
    folded::encode(&snapshot.profiles, "/");
    snapshot
        .profiles
        .iter()
        .for_each(|profile| _ = page::profile(profile, "/"));
});
