//! `pmuscope top`, in a pseudo-terminal.

use crate::support::*;
use crate::{config, session};

#[test]
fn it_ranks_an_agents_cgroups_opens_their_functions_and_says_when_it_is_stale() {
    need!("root", "setsid", "unshare");
    let top = Cgroup::new();
    let (busy, _idle) = (top.child("zealous"), top.child("asleep"));
    let _job = busy.start(&[&work(), "spin", "120"]);
    let sessions = format!(
        "{}, {}",
        session("cpu", "frequency: 199"),
        session("runqueue", "")
    );
    let mut agent = Agent::traced(&config(&top, "", &sessions));
    let mut terminal = Terminal::start(&[&binary(), "top", "--url", agent.address()]);
    terminal.wait_for_line("its cores and its wait", |line| {
        let figures = Vec::from_iter(
            line.split_whitespace()
                .filter_map(|word| word.parse::<f64>().ok()),
        );
        line.contains("zealous") && figures.len() == 2 && (0.05..1.1).contains(&figures[0])
    });
    let screen = terminal.screen().contents();
    assert!(screen.find("zealous") < screen.find("asleep"), "{screen}");
    terminal.press("\x1b[B\r");
    terminal.wait_for("zealous, session cpu");
    terminal.wait_for("alpha");
    terminal.press("\x1b[D");
    terminal.wait_for("CORES");
    agent.stop();
    terminal.wait_for("stale for");
    terminal.press("q");
    assert_eq!(terminal.status(), Some(0));
    until("the terminal to be as it was", || {
        !terminal.screen().alternate_screen()
    });
}

#[test]
fn it_collects_by_itself() {
    need!("root", "setsid");
    let top = Cgroup::new();
    let _job = top.start(&[&work(), "delta", "120"]);
    let mut terminal = Terminal::start(&[&binary(), "top"]);
    terminal.wait_for(&top.path);
    terminal.press("\r");
    terminal.wait_for("delta");
    terminal.press("\x03");
    assert_eq!(terminal.status(), Some(0));
}

#[test]
fn without_a_terminal_or_an_agent_it_says_so() {
    need!("setsid");
    let (status, _, log) = pmuscope(&["top"]);
    assert!(status == 2 && log.contains("needs a terminal"), "{log}");
    let address = format!("127.0.0.1:{}", free_port());
    let mut terminal = Terminal::start(&[&binary(), "top", "--url", &address]);
    terminal.wait_for("no agent answers at");
    assert_eq!(terminal.status(), Some(1));
}
