//! The walks of Java, Python and Node.js processes, whose memory the input damages.
//!
//! An input is a byte that picks a service, one that picks its first sample, and then edits. The services start anew
//! in each run, so an input that fails may not fail again: read the backtrace.
#![no_main]

mod damage;
#[path = "../one_process.rs"]
mod one_process;
mod subject;

use std::sync::{Arc, OnceLock};

use pmuscope::config::Config;
use pmuscope::decode::Words;
use pmuscope::host::Host;
use pmuscope::kernel::monotonic_nanoseconds;
use pmuscope::model::Language;
use pmuscope::runtimes::Runtimes;
use pmuscope::symbols::{ModuleStore, Settings};
use pmuscope::tasks::ModuleId;
use pmuscope::unwind::{Loading, MAX_DEPTH, Unwinder, UserState, register_mask};

use self::damage::Edit;
use self::subject::{Subject, arch};

const COMMANDS: [&str; 8] = [
    "java Service.java split",
    "java Service.java calls",
    "java -Xint Service.java split",
    "python3 service.py split",
    "python3 service.py threads",
    "node service.js split",
    "node service.js sort",
    "node --jitless service.js split",
];
const LANGUAGES: [Language; 3] = [Language::Jvm, Language::Python, Language::Node];
const SAMPLES: u8 = 4;

struct Bench {
    host: Arc<Host>,
    store: ModuleStore,
    subjects: Vec<Subject>,
}

static BENCH: OnceLock<Bench> = OnceLock::new();

/// Walks a few samples, and returns how many frames of the runtime it found.
fn walk(bench: &Bench, subject: &Subject, first_sample: usize, edits: &[Edit]) -> usize {
    let mut tasks = one_process::tasks(subject.pid(), &subject.mappings);
    let mask = register_mask(arch()).unwrap();
    let mut unwinder = Unwinder::new(bench.store.clone(), arch(), mask, Loading::AtOnce).unwrap();
    let runtimes = Runtimes::new(bench.host.clone(), &LANGUAGES).unwrap();
    let mut runtimes = runtimes.reading_with(damage::open);
    let mut found = 0;
    for number in 0..SAMPLES {
        let own_edits = edits.iter().filter(|edit| edit.sample % SAMPLES == number);
        damage::begin_sample(own_edits.copied());
        let sample = subject.sample(first_sample + usize::from(number));
        let mut stack = sample.stack.to_vec();
        damage::damage(damage::STACK, sample.ip, &mut stack);
        let user = UserState {
            registers: sample.registers,
            stack: &stack,
            chain: Words::default(),
        };
        let origin = tasks.origin(sample.task, None, None).unwrap();
        let time = monotonic_nanoseconds();
        let mut frames = Vec::new();
        runtimes
            .unwind(&mut unwinder, &mut tasks, origin, user, time, &mut frames)
            .unwrap();
        assert!(frames.len() <= 2 * MAX_DEPTH, "{} frames", frames.len());
        frames.retain(|frame| frame.module == ModuleId::RUNTIME);
        found += frames.len();
    }
    found
}

fn start() -> Bench {
    let host = Arc::new(Host::under("/".as_ref()));
    let settings = Settings::of_recording(&Config::default(), "/".into());
    let bench = Bench {
        store: ModuleStore::start(host.clone(), settings).unwrap(),
        subjects: COMMANDS
            .map(|command| Subject::start(&host, command))
            .into(),
        host,
    };
    for (subject, command) in bench.subjects.iter().zip(COMMANDS) {
        let is_read = (0..64).any(|first_sample| walk(&bench, subject, first_sample, &[]) > 0);
        assert!(is_read, "no frame of {command} is found in whole memory");
    }
    bench
}

libfuzzer_sys::fuzz_target!(
    init: {
        BENCH.get_or_init(start);
    },
    |bytes: &[u8]| {
        if let [subject, first_sample, edits @ ..] = bytes {
            let bench = BENCH.get().unwrap();
            let subject = &bench.subjects[usize::from(*subject) % COMMANDS.len()];
            let (edits, _) = edits.as_chunks();
            let edits: Vec<_> = edits.iter().map(Edit::parse).collect();
            walk(bench, subject, (*first_sample).into(), &edits);
        }
    }
);
