//! The status page, in headless Chromium.

use serde_json::{Value, json};

use crate::support::*;

const BROWSER_FLAGS: [&str; 8] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1300,1500",
];

struct Browser {
    url: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

impl Browser {
    fn open(page: &str) -> Self {
        let port = free_port();
        let profile = folder();
        let mut arguments = Vec::from(BROWSER_FLAGS.map(String::from));
        arguments.push(format!("--user-data-dir={}", profile.path().display()));
        if rustix::process::geteuid().is_root() {
            arguments.push("--no-sandbox".into());
        }
        let mut browser = Self {
            url: format!("http://127.0.0.1:{port}"),
            _driver: Process::quiet(&["chromedriver", &format!("--port={port}")]),
            _profile: profile,
        };
        Endpoint::new(browser.url.clone()).wait_for("/status");
        let session = browser.post(
            "session",
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": arguments}}}}),
        );
        browser.url += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.post("url", json!({"url": page}));
        browser
    }

    fn post(&self, command: &str, body: Value) -> Value {
        let request = ureq::post(format!("{}/{command}", self.url))
            .config()
            .proxy(None)
            .http_status_as_error(false)
            .build();
        let mut response = request.send(body.to_string()).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        let mut answer: Value = serde_json::from_str(&answer).unwrap();
        answer["value"].take()
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.post(
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    #[track_caller]
    fn wait_for(&self, selector: &str, text: &str) -> String {
        let element = format!(
            "[...document.querySelectorAll({selector:?})].find((element) => element.textContent.includes({text:?}))"
        );
        eventually(&format!("{text} in {selector}"), || {
            if self.evaluate(&format!("!!{element}")) == true {
                Ok(())
            } else {
                Err(self.evaluate("document.body.innerText").to_string())
            }
        });
        element
    }

    #[track_caller]
    fn click(&self, selector: &str, text: &str) {
        self.evaluate(&format!("{}.click()", self.wait_for(selector, text)));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = ureq::delete(&self.url).config().proxy(None).build().call();
    }
}

#[test]
fn the_page_leads_from_a_cgroup_to_a_line_and_a_name_stays_text() {
    need!("root", "unshare", "chromedriver", "objcopy");
    let top = Cgroup::new();
    let web = top.child("web.service");
    let odd = top.child("batch.service");
    let folder = folder();
    let program = folder.path().join("odd").display().to_string();
    let name = "<script>document.title='x'</script><img src=x>";
    run(&[
        "objcopy",
        "--redefine-sym",
        &format!("alpha={}", name.replace('=', "")),
        &work(),
        &program,
    ]);
    // Narrowed, so that the run does not wait for the DWARF of whatever else this machine runs.
    let cpu = "{kind: cpu, processes: [work, odd], frequency: 499, stacks: true, symbols: dwarf, top: 4, duration: 3s, every: 1h}";
    let sessions = format!("{cpu}, {{kind: memory}}, {{kind: runqueue, duration: 3s, every: 1h}}");
    let jobs = [
        web.start(&[&work(), "shares", "60"]),
        web.start(&[&work(), "calls", "60"]),
        odd.start(&[&program, "spin", "60"]),
    ];
    let agent = Agent::traced(&crate::config(
        &top,
        "{name: sched, events: [cpu-clock, context-switches]}",
        &sessions,
    ));
    agent.scrape_until("the runs", |metrics| {
        metrics.runs("cpu") + metrics.runs("runqueue") == 2.0
    });
    drop(jobs);
    let browser = Browser::open(&agent.url);
    browser.wait_for("#sources", "shared engine");
    browser.click("#cgroups a", "batch.service");
    browser.wait_for("#chosen", "batch.service");
    browser.click("#rankings a", "<script>");
    browser.wait_for("#function h3", "<script>");
    browser.wait_for("#flame button", "<img src");
    assert_eq!(
        browser.evaluate("[document.scripts.length, document.images.length, document.title.startsWith('pmuscope')]"),
        json!([1, 0, true])
    );
    browser.click("#cgroups a", "web.service");
    browser.click("#rankings a", "beta");
    browser.wait_for("#function h3", "beta");
    browser.wait_for("#function td", "work.c:");
    browser.wait_for("#function td", "mov");
    browser.wait_for("#histograms figure", "runqueue latency");
    let width = || {
        browser.evaluate(&format!(
            "{}.style.width",
            browser.wait_for("#flame button", "beta")
        ))
    };
    assert_ne!(width(), "100%");
    browser.click("#flame button", "beta");
    assert_eq!(width(), "100%");
    assert_eq!(
        browser.evaluate(
            "performance.getEntriesByType('resource').every((entry) => entry.name.startsWith(location.origin))"
        ),
        true
    );
}

#[test]
fn the_page_serves_a_recording() {
    need!("chromedriver");
    let folder = folder();
    let path = folder.path().join("perf.data");
    capture::Capture {
        records: 4000,
        program: work(),
        ..Default::default()
    }
    .write(&path);
    let agent = Agent::replaying(path.to_str().unwrap(), "");
    let browser = Browser::open(&format!("{}/#function=delta", agent.url));
    browser.wait_for("#histograms", "level=dram");
    browser.wait_for("#rankings", "Mean cycles");
    browser.wait_for("#function h3", "delta");
}
