//! The default config beside all the workloads that would make it hold much memory, at once.

use std::io::Write;
use std::net::TcpStream;

use crate::support::*;
use crate::{at_most, load, meter, scrape_each, show};

const SCRAPES: usize = 16;
/// Each of these cgroups runs a file of its own, whose tables fit the limit only alone.
const CROWDED_FILES: usize = 4;
const UNREAD_PROFILES: usize = 20;

/// Eight processes with a perf map of 60 MB each, in a `/tmp` of their own.
fn script_with_perf_maps() -> String {
    let jit = build("jit", "jit.c", r#"cc -O1 -o "$out" "$in""#);
    let lines = r#"printf "%x 40 %s\n", 0x20000000 + 64 * $_, "x" x 287 for 1 .. 200000"#;
    format!(
        "exec 3<{jit}; mount -t tmpfs none /tmp; perl -e '{lines}' >/tmp/map; cat <&3 >/tmp/jit; chmod +x /tmp/jit; \
         for n in $(seq 8); do /tmp/jit & ln /tmp/map /tmp/perf-$!.map; done; touch /tmp/map; wait"
    )
}

fn ask_and_never_read(agent: &Agent) -> TcpStream {
    let mut stream = TcpStream::connect(agent.address()).unwrap();
    let request = "GET /profiles/cpu?format=folded&from=now-1h HTTP/1.1\r\nHost: agent\r\n\r\n";
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

pub fn hostile() {
    let (top, folder, greedy) = (Cgroup::new(), folder(), greedy());
    let mut commands = vec![format!("{greedy} return-addresses 3600"); 2];
    // The others need only a sample now and then. Most are to be of endless stacks.
    let mut add_niced = |command: String| commands.push(format!("nice -n 12 {command}"));
    for mode in ["many-mappings", "map-and-unmap", "sleepers"] {
        add_niced(format!("{greedy} {mode}"));
    }
    add_niced(big_tables("names"));
    add_niced(big_tables("symbols"));
    for index in 0..CROWDED_FILES {
        let copy = folder.path().join(format!("crowded{index}"));
        std::fs::copy(big_tables("crowded"), &copy).unwrap();
        add_niced(copy.display().to_string());
    }
    let maps = write(folder.path().join("maps.sh"), script_with_perf_maps());
    add_niced(format!("unshare --mount --pid --kill-child sh -e {maps}"));
    add_niced(format!("{} spin 1e6", work()));

    let agent = Agent::traced(&format!("cgroups: {{include: '{}/*'}}", top.path));
    let meter = meter(&agent.process);
    let start = |(index, command): (usize, &String)| {
        let cgroup = top.child(&format!("c{index}"));
        let process = cgroup.start(&["sh", "-c", &format!("exec {command}")]);
        (process, cgroup)
    };
    let workloads = Vec::from_iter(commands.iter().enumerate().map(start));
    let cpu = load(&meter, || scrape_each(&agent, 15, SCRAPES));
    show("over four minutes", cpu, "% of a core");
    let peak = || agent.process.mebibytes("VmHWM");
    at_most("peak memory", peak(), "MiB", 128.0);
    for _ in 0..4 {
        let _clients = [(); UNREAD_PROFILES].map(|()| ask_and_never_read(&agent));
        scrape_each(&agent, 15, 1);
    }
    at_most("with clients that never read", peak(), "MiB", 128.0);
    let (_, neighbour) = workloads.last().unwrap();
    let metrics = agent.scrape();
    let samples = metrics.by("function", "hot_function_samples", &[neighbour.label()]);
    show(
        "the samples of a modest neighbour",
        samples.values().sum(),
        "",
    );
    let unknown = samples.get("[unknown]").copied();
    at_most("of them unnamed", unknown.unwrap_or(0.0), "", 0.0);
    for (reason, count) in metrics.by("reason", "dropped_total", &[]) {
        show(&format!("dropped: {reason}"), count, "");
    }
}
