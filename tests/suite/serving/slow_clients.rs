//! Clients that do not read, or hang up, cost the agent bounded memory and keep no scraper out.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;
use crate::{NOTHING, config};

const PROFILE: &str = "/profiles/cpu?format=folded";
/// The budgets of responses, in MiB, and some more for connections and the renderers' own work.
const PAGES_MEMORY: f64 = 16.0 + 8.0;
const SCRAPES_MEMORY: f64 = 8.0 + 8.0;

fn request(agent: &Agent, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(agent.address()).unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: agent\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Waits for the answer to begin, and reads no more of it than its status.
fn status_of(stream: &mut TcpStream) -> String {
    let mut start = [0; b"HTTP/1.1 200".len()];
    match stream.read_exact(&mut start) {
        Ok(()) => text(&start[b"HTTP/1.1 ".len()..]),
        Err(_) => "closed".into(),
    }
}

fn has_answer(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let peeked = stream.peek(&mut [0]);
    stream.set_nonblocking(false).unwrap();
    !peeked.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

/// Sets the peak of the agent's resident memory to its present size, and returns that.
fn reset_peak(agent: &Agent) -> f64 {
    std::fs::write(format!("/proc/{}/clear_refs", agent.process.pid()), "5").unwrap();
    agent.process.mebibytes("VmHWM")
}

fn agent_with_a_large_profile(top: &Cgroup) -> Agent {
    let program = build(
        "long-stacks",
        "long-stacks.c",
        r#"cc -O0 -fno-omit-frame-pointer -o "$out" "$in""#,
    );
    let job = top.child("job");
    let _spinner = job.start(&[&program]);
    let session =
        "{kind: cpu, frequency: 999, stacks: true, duration: 3s, every: 1h, cpu_budget: 100%}";
    let agent = Agent::start(&config(top, "", session));
    agent.wait_for(PROFILE);
    let size = agent.text(PROFILE).len();
    assert!(size > 2 << 20, "the profile has only {size} bytes");
    agent
}

#[test]
fn fifty_clients_that_do_not_read_a_profile_and_600_that_hang_up_hold_up_no_scrape() {
    need!("root", "cc");
    let top = Cgroup::new();
    let agent = agent_with_a_large_profile(&top);
    let whole = agent.text(PROFILE);
    let before = reset_peak(&agent);

    let mut unread: Vec<_> = (0..50).map(|_| request(&agent, PROFILE)).collect();
    assert!(agent.scrape().has("build_info", &[]));
    assert!(
        !unread.iter().all(has_answer),
        "the scrape waited for the profiles"
    );
    let statuses: Vec<_> = unread.iter_mut().map(status_of).collect();
    let refused = statuses.iter().filter(|status| *status == "503").count();
    let metrics = agent.fresh();
    assert_eq!(metrics.dropped("request_wait"), refused as f64);
    assert!(metrics.dropped("response_memory") > 0.0, "{statuses:?}");

    for index in 0..600 {
        let stream = request(&agent, [PROFILE, "/status.json", "/metrics"][index % 3]);
        // Gives the agent time to take the request, which it would otherwise never see.
        pause(1);
        drop(stream);
    }
    agent.scrape_until("the abandoned requests", |metrics| {
        metrics.dropped("abandoned_requests") > 0.0
    });
    assert!(agent.text(PROFILE) == whole);
    let peak = agent.process.mebibytes("VmHWM");
    assert!(
        peak < before + PAGES_MEMORY && peak < 128.0,
        "{before} MiB rose to {peak}"
    );
}

#[test]
fn scrapers_that_do_not_read_give_way_to_one_that_does() {
    // Every line carries the node's name, which makes a scrape of a few lines large.
    let agent = Agent::start(&format!("{NOTHING}node: {}", "n".repeat(300_000)));
    assert!(agent.text("/metrics").len() > 2 << 20);
    let before = reset_peak(&agent);
    let mut unread = Vec::new();
    for _ in 0..12 {
        // Far enough apart that no two share a snapshot.
        pause(300);
        let mut stream = request(&agent, "/metrics");
        assert_eq!(status_of(&mut stream), "200");
        unread.push(stream);
    }
    unread.extend((0..50).map(|_| request(&agent, "/metrics")));
    assert!(agent.fresh().dropped("response_memory") > 0.0);
    let peak = agent.process.mebibytes("VmHWM");
    assert!(
        peak < before + SCRAPES_MEMORY,
        "{before} MiB rose to {peak}"
    );
}
