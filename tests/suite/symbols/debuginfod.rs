//! Debug files from elfutils' own server, and from servers that misbehave.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use crate::support::*;
use crate::{config, session};

/// A stripped program in a folder, with its debug file under `served`.
struct Stripped {
    folder: tempfile::TempDir,
}

impl Stripped {
    fn new() -> Self {
        let folder = folder();
        shell(&format!(
            "cd {}; mkdir served; cc -O1 -g -pthread -Wl,--build-id=0xfeed0123456789ab -o whole {}
             objcopy --only-keep-debug whole served/program.debug; strip -o program whole",
            folder.path().display(),
            repository("tests/fixtures/work.c").display()
        ));
        Self { folder }
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// The server listens on every interface, so it runs in a network of its own with the whole of a script.
    fn with_real_server(&self, script: &str) -> String {
        let (served, database) = (self.path("served"), self.path("database"));
        let script = format!(
            "ip link set lo up
             env -u DEBUGINFOD_URLS debuginfod -p 8002 -d {database} -F {served} >/dev/null 2>&1 &
             until curl -sf -o /dev/null http://127.0.0.1:8002/buildid/feed0123456789ab/debuginfo; do sleep 0.1; done
             {script}"
        );
        let isolated = "timeout 120 unshare --net --pid --kill-child --mount-proc sh -ec";
        run(&[Vec::from_iter(isolated.split(' ')), vec![&script]].concat())
    }

    fn symbolize(&self, variables: &str, arguments: &str) -> String {
        format!(
            "XDG_CACHE_HOME={} {variables} {} symbolize {arguments} --elf {} {:x} 2>&1",
            self.path("cache"),
            binary(),
            self.path("program"),
            symbol(&self.path("whole"), "alpha").0
        )
    }

    fn cached(&self) -> usize {
        std::fs::read_dir(self.path("cache/pmuscope")).map_or(0, Iterator::count)
    }
}

/// Gives every request this body, or with none never answers. The channel gets each request's first line.
fn server(body: Option<Vec<u8>>) -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (note, requests) = mpsc::channel();
    std::thread::spawn(move || {
        let mut waiting = Vec::new();
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = note.send(head.concat());
            match &body {
                Some(body) => {
                    let head = b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n";
                    let _ = connection.write_all(&[head, &body[..]].concat());
                }
                None => waiting.push(connection),
            }
        }
    });
    (url, requests)
}

#[test]
fn a_command_fetches_from_the_real_server_only_if_told_to_and_then_has_its_cache() {
    need!("root", "unshare", "ip", "curl", "debuginfod", "objcopy");
    let program = Stripped::new();
    let unasked = program.with_real_server(&program.symbolize("DEBUGINFOD_URLS=", ""));
    assert!(
        unasked.contains("program+0x") && program.cached() == 0,
        "{unasked}"
    );

    let urls = "DEBUGINFOD_URLS='http://127.0.0.1:8002/nothing http://127.0.0.1:8002/'";
    let fetched = program.with_real_server(&program.symbolize(urls, ""));
    assert!(
        fetched.contains("alpha+0x0") && fetched.contains("work.c:"),
        "{fetched}"
    );

    let (url, requests) = server(None);
    let cached = shell(&program.symbolize(&format!("DEBUGINFOD_URLS={url}"), ""));
    assert!(
        cached.contains("alpha+0x0") && requests.try_recv().is_err(),
        "{cached}"
    );
}

#[test]
fn the_agent_names_a_stripped_program_once_the_real_server_has_answered() {
    need!("root", "unshare", "ip", "curl", "debuginfod", "objcopy");
    let program = Stripped::new();
    let config = format!(
        "counters: []\nsessions: [{}]\ndebuginfod: {{urls: 'http://127.0.0.1:8002', cache: cache/pmuscope}}",
        session("cpu", "processes: [program]")
    );
    let metrics = program.with_real_server(&format!(
        "{} spin 100 & {} --config {} 2>/dev/null &
         until curl -s http://127.0.0.1:10164/metrics | grep 'function=\"alpha\"'; do sleep 0.2; done",
        program.path("program"),
        binary(),
        write(program.path("config.yaml"), config)
    ));
    assert!(metrics.contains("module=\"program\"") && program.cached() == 1);
}

#[test]
fn a_file_of_another_build_or_past_the_cap_is_refused_and_not_kept() {
    need!("objcopy");
    let program = Stripped::new();
    let own = std::fs::read(program.path("served/program.debug")).unwrap();
    for (body, cap, cause) in [
        (std::fs::read(work()).unwrap(), "1MB", "with that build id"),
        (b"<html>".to_vec(), "1MB", "with that build id"),
        (own, "1KB", "larger than the limit"),
    ] {
        let (url, requests) = server(Some(body));
        let config = format!("debuginfod: {{urls: '{url}', max_file_size: {cap}}}");
        let arguments = format!("--config {}", write(program.path("config.yaml"), config));
        let answer = shell(&program.symbolize("", &arguments));
        assert!(
            answer.contains("program+0x") && answer.contains(cause),
            "{answer}"
        );
        assert_eq!((program.cached(), requests.try_iter().count()), (0, 1));
    }
}

#[test]
fn the_oldest_files_leave_a_full_cache_and_no_others() {
    need!("objcopy");
    let program = Stripped::new();
    let [old, foreign] = ["00aa.debug", "notes.debug"].map(|name| {
        write(
            program.path(&format!("cache/pmuscope/{name}")),
            [0; 999_000],
        )
    });
    let (url, _requests) = server(std::fs::read(program.path("served/program.debug")).ok());
    let config = format!("debuginfod: {{urls: '{url}', max_cache_size: 1MB}}");
    let arguments = format!("--config {}", write(program.path("config.yaml"), config));
    assert!(shell(&program.symbolize("", &arguments)).contains("alpha+0x0"));
    assert_eq!(
        [old, foreign].map(|path| std::fs::exists(path).unwrap()),
        [false, true]
    );
}

#[test]
fn a_server_that_never_answers_holds_up_no_run_and_no_other_name() {
    need!("root", "objcopy");
    let (program, top, (url, requests)) = (Stripped::new(), Cgroup::new(), server(None));
    let job = top.child("job");
    let _spinner = job.start(&[&program.path("program"), "spin", "600"]);
    let sampling = session("cpu", &format!("cgroups: ['{}']", job.path));
    let agent = Agent::start(&format!(
        "{}debuginfod: {{urls: '{url}', cache: {}}}",
        config(&top, "", &sampling),
        program.path("cache")
    ));
    until("a request", || requests.try_recv().is_ok());
    let name = format!("program+{:#x}", symbol(&program.path("whole"), "alpha").0);
    agent.after_run("cpu");
    agent.scrape_until("the function", |metrics| {
        metrics.sum(
            "hot_function_share_ratio",
            &[job.label(), ("function", &name)],
        ) > 0.5
    });
    assert!(requests.try_recv().is_err());
}
