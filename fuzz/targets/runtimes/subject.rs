//! A real service in Java, Python or JavaScript, sampled at work and then stopped.

use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use perf_event_open_sys::bindings::*;
use pmuscope::decode::record::{self, Record, Sample};
use pmuscope::host::Host;
use pmuscope::kernel::{Control, Kernel, Linux, Ring, Target};
use pmuscope::model::{Arch, Attr, Flag, Mapping, Pid};
use pmuscope::unwind::register_mask;
use rustix::process::{Signal, kill_process};

/// The CPU time in which a service starts, and has its hot code compiled.
const WARM_UP: Duration = Duration::from_secs(5);
const SAMPLING: Duration = Duration::from_millis(300);
const PERIOD_NANOSECONDS: u64 = 3_000_000;
const STACK_BYTES: u32 = 16 << 10;
const RING_BYTES: usize = 1 << 20;

pub struct Subject {
    process: Child,
    pub mappings: Vec<Mapping>,
    records: Vec<Vec<u8>>,
}

pub fn arch() -> Arch {
    Arch::named(std::env::consts::ARCH)
}

fn attr() -> Attr {
    let fields = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
    Attr {
        period: PERIOD_NANOSECONDS,
        regs_user: register_mask(arch()).unwrap(),
        stack_user: STACK_BYTES,
        ..Attr::software(PERF_COUNT_SW_CPU_CLOCK)
            .with(&[Flag::ExcludeKernel])
            .sampling(fields)
    }
}

/// That of the threads that run now.
fn cpu_time(host: &Host, pid: Pid) -> Duration {
    let of_thread = |thread| {
        let text = std::fs::read_to_string(host.process_file(thread, "schedstat")).ok()?;
        Some(Duration::from_nanos(text.split(' ').next()?.parse().ok()?))
    };
    assert!(host.process(pid).is_some_and(|process| !process.zombie));
    host.threads(pid).into_iter().filter_map(of_thread).sum()
}

fn sample_threads(host: &Host, pid: Pid) -> Vec<Vec<u8>> {
    let kernel = Linux::default();
    let open = |thread| {
        let target = Target::Thread(thread, None);
        let event = kernel.open(&attr(), target, None).ok()?;
        let ring = Ring::map(&*event, RING_BYTES).ok()?;
        event.control(Control::Enable).ok()?;
        Some((event, ring))
    };
    let events: Vec<_> = host.threads(pid).into_iter().filter_map(open).collect();
    std::thread::sleep(SAMPLING);
    let mut records = Vec::new();
    for (_event, mut ring) in events {
        ring.drain(|bytes| {
            if let Some((PERF_RECORD_SAMPLE, _)) = record::header(bytes) {
                records.push(bytes.to_vec());
            }
        });
    }
    records
}

impl Subject {
    /// It ends with the fuzzer, however that ends.
    pub fn start(host: &Host, command: &str) -> Self {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/runtimes");
        let process = Command::new("setpriv")
            .args(["--pdeathsig", "KILL"])
            .args(command.split(' '))
            .current_dir(fixtures)
            .spawn()
            .unwrap();
        while cpu_time(host, process.id()) < WARM_UP {
            std::thread::sleep(SAMPLING);
        }
        let records = sample_threads(host, process.id());
        assert!(!records.is_empty(), "{command} gave no sample");
        kill_process(rustix::process::Pid::from_child(&process), Signal::STOP).unwrap();
        Self {
            mappings: host.mappings(process.id()).unwrap(),
            process,
            records,
        }
    }

    pub fn pid(&self) -> Pid {
        self.process.id()
    }

    pub fn sample(&self, number: usize) -> Sample<'_> {
        match record::parse(&attr(), &self.records[number % self.records.len()]) {
            Some(Record::Sample(sample)) => sample,
            _ => panic!("the kernel's sample does not parse"),
        }
    }
}
