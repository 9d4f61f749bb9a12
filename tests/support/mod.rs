//! What the tests and the benchmarks share: processes, cgroups, receivers, generators and a fake kernel.
#![allow(dead_code, unused_imports, reason = "each program uses its own part")]

mod agent;
pub mod capture;
mod collector;
pub mod fake;
pub mod http;
mod metrics;
pub mod ping_pong;
mod process;
pub mod profile_store;
mod prometheus;
pub mod records;
pub mod runtimes;
pub mod servers;
pub mod stacks;
mod terminal;
mod turns;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpSocket;

pub use agent::{Agent, Endpoint, Launch};
pub use collector::{Collector, Reply};
pub use metrics::{Metrics, Sample, with_every_switch};
pub use process::{Cgroup, Process};
pub use prometheus::Prometheus;
pub use terminal::Terminal;
pub use turns::alone;
use turns::share_the_machine;

/// Ends a test that lacks something, and says so. With `PMUSCOPE_NO_SKIP` set, that is a failure.
#[macro_export]
macro_rules! need {
    ($($what:expr),+) => {
        if let Some(missing) = [$($what),+].into_iter().find(|what| !$crate::support::have(what)) {
            return $crate::support::skip(missing);
        }
    };
}

pub fn skip(missing: &str) {
    assert!(
        std::env::var_os("PMUSCOPE_NO_SKIP").is_none(),
        "this test needs {missing}"
    );
    // Straight to the stream, since the harness hides what a passing test prints.
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: it needs {missing}",
        std::thread::current().name().unwrap_or_default()
    );
}

/// `root` is the right to make cgroups and count them, `data` the outside test data, and all else a program.
pub fn have(what: &str) -> bool {
    match what {
        "root" => rustix::process::geteuid().is_root() && Cgroup::try_new().is_some(),
        "data" => data("README.md").exists(),
        program => std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).is_file()),
    }
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Recordings and vendors' tables, which are not part of the project.
pub fn data(path: &str) -> PathBuf {
    std::env::var_os("PMUSCOPE_DATA")
        .map_or_else(|| repository("../shared/data"), PathBuf::from)
        .join(path)
}

pub fn binary() -> String {
    std::env::var("PMUSCOPE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_pmuscope").into())
}

/// A folder that any user can read.
pub fn folder() -> tempfile::TempDir {
    share_the_machine();
    tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .tempdir()
        .unwrap()
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> String {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap();
    path.as_ref().display().to_string()
}

pub fn output(words: &[&str]) -> Output {
    share_the_machine();
    Command::new(words[0]).args(&words[1..]).output().unwrap()
}

/// The output of a command that must succeed.
#[track_caller]
pub fn run(words: &[&str]) -> String {
    let output = output(words);
    assert!(
        output.status.success(),
        "{words:?}: {}{}",
        text(&output.stdout),
        text(&output.stderr)
    );
    text(&output.stdout)
}

#[track_caller]
pub fn shell(script: &str) -> String {
    run(&["sh", "-ec", script])
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Runs the binary, and returns its status, its output and its log.
pub fn pmuscope(arguments: &[&str]) -> (i32, String, String) {
    let output = output(&[&[&*binary()], arguments].concat());
    (
        output.status.code().unwrap_or(-1),
        text(&output.stdout),
        text(&output.stderr),
    )
}

#[track_caller]
pub fn replay(arguments: &[&str]) -> Metrics {
    Metrics::parse(&run(&[
        &[&*binary(), "replay", "--format", "prometheus"],
        arguments,
    ]
    .concat()))
}

fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// Builds a fixture once, by a command in which `$in` is its source and `$out` the result.
pub fn build(name: &str, source: &str, command: &str) -> String {
    // Before the lock below, for which a test that is alone may wait.
    share_the_machine();
    let source = repository("tests/fixtures").join(source);
    let out = scratch(&format!(
        "{:08x}/{name}",
        crc32fast::hash(&[&std::fs::read(&source).unwrap(), command.as_bytes()].concat())
    ));
    std::fs::create_dir_all(out.parent().unwrap()).unwrap();
    let lock = File::open(out.parent().unwrap()).unwrap();
    lock.lock().unwrap();
    if !out.exists() {
        shell(&format!(
            "in='{}' out='{}'; {command}",
            source.display(),
            out.display()
        ));
    }
    out.display().to_string()
}

/// The program of `fixtures/greedy.c`.
pub fn greedy() -> String {
    let command = r#"cc -O1 -fno-omit-frame-pointer -pthread -o "$out" "$in""#;
    build("greedy", "greedy.c", command)
}

/// A program of `fixtures/big-tables.sh`.
pub fn big_tables(shape: &str) -> String {
    let command = format!(r#"bash "$in" {shape} "$out""#);
    build(shape, "big-tables.sh", &command)
}

/// The program of `fixtures/work.c`.
pub fn work() -> String {
    std::env::var("PMUSCOPE_WORK").unwrap_or_else(|_| {
        build(
            "work",
            "work.c",
            r#"cc -O1 -g -fno-omit-frame-pointer -pthread -o "$out" "$in""#,
        )
    })
}

/// The program of `fixtures/blocked.c`.
pub fn blocked() -> String {
    build("blocked", "blocked.c", r#"cc -O1 -pthread -o "$out" "$in""#)
}

/// The program of `fixtures/changes.c`.
pub fn changes() -> String {
    build("changes", "changes.c", r#"cc -O1 -o "$out" "$in""#)
}

/// `fixtures/shop.cpp`, whose functions take known times.
pub fn shop() -> String {
    build("shop", "shop.cpp", r#"c++ -O2 -pthread -o "$out" "$in""#)
}

/// The file addresses and sizes of a program's functions, as `nm` has them.
pub fn symbol(program: &str, name: &str) -> (u64, u64) {
    let table = run(&["nm", "-S", program]);
    let fields: Vec<_> = table
        .lines()
        .find(|line| line.ends_with(&format!(" {name}")))
        .unwrap()
        .split(' ')
        .collect();
    (
        u64::from_str_radix(fields[0], 16).unwrap(),
        u64::from_str_radix(fields[1], 16).unwrap(),
    )
}

/// Tries until there is an answer. The limit only ends a test that would hang.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(answer) => return answer,
            Err(state) => assert!(
                start.elapsed() < Duration::from_secs(60),
                "waited in vain for {what}\n{state}"
            ),
        }
        pause(50);
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()).ok_or_else(String::new));
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

#[track_caller]
pub fn assert_near(what: &str, value: f64, expected: f64, share: f64) {
    assert!(
        (value - expected).abs() <= expected * share,
        "{what}: {value} is not within {}% of {expected}",
        100.0 * share
    );
}

/// A port that refuses connections until the caller starts a server on it.
///
/// A socket stays bound to the port and never listens, so the kernel gives the port to no other
/// test, however long the server is down. The server must set `SO_REUSEADDR`, as nearly all do.
pub fn free_port() -> u16 {
    static RESERVED: Mutex<Vec<TcpSocket>> = Mutex::new(Vec::new());
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let port = socket.local_addr().unwrap().port();
    RESERVED.lock().push(socket);
    port
}

/// Reads lines such as `alpha 1.5`.
pub fn figure(text: &str, name: &str) -> f64 {
    text.lines()
        .find_map(|line| {
            line.strip_prefix(name)?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .unwrap_or_else(|| panic!("no {name} in {text}"))
}
