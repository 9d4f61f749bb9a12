//! A recording, through the whole pipeline and every exporter.
#![no_main]

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use pmuscope::config::Config;
use pmuscope::export::cachelines::{self, Addresses};
use pmuscope::export::{folded, page, pprof, prometheus, table};
use pmuscope::host::Host;
use pmuscope::model::{Labels, Snapshot};
use pmuscope::sample::Replay;
use pmuscope::series::report_recording;
use pmuscope::symbols::{ModuleStore, Settings};

/// No path that a recording names is opened.
const NO_FILES: &str = "/dev/null";

static CONFIG: LazyLock<Config> = LazyLock::new(Config::default);
static STORE: LazyLock<ModuleStore> = LazyLock::new(|| {
    let settings = Settings::of_recording(&CONFIG, NO_FILES.into());
    ModuleStore::start(Host::under("/".as_ref()).into(), settings).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = rustix::fs::memfd_create("perf.data", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let file = std::fs::File::from(file);
    file.write_all_at(bytes, 0).unwrap();
    let paths = [format!("/proc/self/fd/{}", file.as_raw_fd()).into()];
    let replay = Replay {
        paths: &paths,
        config: &CONFIG,
        top: None,
        symfs: NO_FILES.into(),
        symbols: "none".parse().ok(),
        firmware: None,
        cachelines: bytes.len().is_multiple_of(3),
    };
    let Ok(replayed) = replay.run_with(&STORE) else {
        return;
    };
    let mut reports = Vec::new();
    for one in replayed.runs {
        let (lines, contention) = (&one.run.contended_lines, one.run.method.contention);
        cachelines::write(&mut std::io::sink(), lines, contention, Addresses::Shown).unwrap();
        reports.push(report_recording(&one.name, &one.settings, &CONFIG, one.run));
    }
    let snapshot = Arc::new(Snapshot::new(Labels::default(), &reports));
    table::write(&mut std::io::sink(), &snapshot).unwrap();
    prometheus::write(
        &mut std::io::sink(),
        &snapshot,
        prometheus::Format::Protobuf,
    )
    .unwrap();
    let profiles = snapshot.profiles();
    pprof::write(&mut std::io::sink(), &profiles, "/").unwrap();
    folded::write(&mut std::io::sink(), &profiles, "/").unwrap();
    for profile in &profiles {
        page::flames(profile);
        page::Stacks::of(profile);
    }
});
