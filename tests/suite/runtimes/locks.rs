//! Each language builds its locks and its queues on futexes, in its own way. Only the locks may read as `lock`.

use crate::support::runtimes::Service;
use crate::support::stacks::Stacks;
use crate::support::*;

const RUST: &str = "
use std::sync::{Condvar, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::Duration;

static LOCK: Mutex<()> = Mutex::new(());
const TURN: Duration = Duration::from_millis(10);

#[inline(never)]
fn take_turns() {
    loop {
        let held = LOCK.lock();
        sleep(TURN);
        drop(held);
        sleep(TURN / 10);
    }
}

fn main() {
    spawn(take_turns);
    spawn(take_turns);
    spawn(|| loop {
        drop(Condvar::new().wait_timeout(Mutex::new(()).lock().unwrap(), TURN));
    });
    let (_sender, orders) = mpsc::channel::<()>();
    while orders.recv_timeout(TURN).is_err() {}
}";

/// The waits of a command, once it has started, each with its reason as the root frame.
fn waits_of(words: &[&str], function: &str) -> Stacks {
    let _alone = alone();
    let process = Process::start(words);
    let (program, pid) = (binary(), process.pid().to_string());
    let profile = || {
        let options = "--kind offcpu --by reason --format folded --duration 2s --overhead 100%";
        let options = Vec::from_iter(options.split(' '));
        let command = [&program, "profile", "--pid", &pid];
        Stacks::parse(&run(&[Launch::TRACEFS, &command, &options].concat()))
    };
    until("its start", || profile().with(function).weight() > 0.0);
    profile()
}

/// Two threads take turns at a lock in a function, while others are idle.
#[track_caller]
fn assert_only_the_lock_is_one(words: &[&str], function: &str) {
    let waits = waits_of(words, function);
    let on_lock = waits.with(function).share(|stack| stack.has("lock"));
    assert!((0.3..0.6).contains(&on_lock), "{on_lock}: {waits:?}");
    let of_function = waits.with("lock").share(|stack| stack.has(function));
    assert!(of_function > 0.9, "{of_function}: {waits:?}");
    let of_others = waits.share(|stack| !stack.has(function));
    assert!(of_others > 0.25, "{of_others}: {waits:?}");
}

#[test]
fn in_java() {
    need!("root", "unshare", "javac");
    let service = Service::java();
    assert_only_the_lock_is_one(&service.words(&["contend"]), "shop.Service.takeTurns");
}

#[test]
fn in_python() {
    need!("root", "unshare", "python3");
    let service = Service::python();
    assert_only_the_lock_is_one(&service.words(&["contend"]), "take_turns");
    let waits = waits_of(&service.words(&["share_the_gil"]), "split");
    assert!(waits.share(|stack| stack.has("lock")) > 0.9, "{waits:?}");
}

#[test]
fn in_rust() {
    need!("root", "unshare", "rustc");
    let folder = folder();
    let source = write(folder.path().join("store.rs"), RUST);
    shell(&format!("rustc -O -o {source}.out {source}"));
    assert_only_the_lock_is_one(&[&format!("{source}.out")], "store::take_turns");
}
