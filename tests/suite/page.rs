//! The status page, in headless Chromium.

use serde_json::{Value, json};

use crate::support::*;

struct Browser {
    url: String,
    _driver: Process,
    _profile: tempfile::TempDir,
}

impl Browser {
    fn open(page: &str) -> Self {
        let (port, profile) = (free_port(), folder());
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1300,1500";
        let mut arguments: Vec<_> = flags
            .split(' ')
            .map(String::from)
            .chain([format!("--user-data-dir={}", profile.path().display())])
            .collect();
        arguments.extend(
            rustix::process::geteuid()
                .is_root()
                .then(|| "--no-sandbox".into()),
        );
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
        serde_json::from_str::<Value>(
            &request
                .send(body.to_string())
                .unwrap()
                .body_mut()
                .read_to_string()
                .unwrap(),
        )
        .unwrap()["value"]
            .take()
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
            (self.evaluate(&format!("!!{element}")) == true)
                .then_some(())
                .ok_or_else(|| self.evaluate("document.body.innerText").to_string())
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
    let (top, folder, name) = (
        Cgroup::new(),
        folder(),
        "<script>document.title='x'</script><img src=x>",
    );
    let (web, odd, program) = (
        top.child("web.service"),
        top.child("batch.service"),
        folder.path().join("odd").display().to_string(),
    );
    run(&[
        "objcopy",
        "--redefine-sym",
        &format!("alpha={}", name.replace('=', "")),
        &work(),
        &program,
    ]);
    let sessions = "{kind: cpu, frequency: 499, stacks: true, symbols: dwarf, top: 4, duration: 3s, every: 1h}, {kind: memory}, {kind: runqueue, duration: 3s, every: 1h}";
    let jobs = [
        web.start(&[&work(), "shares", "60"]),
        web.start(&[&work(), "calls", "60"]),
        odd.start(&[&program, "spin", "60"]),
    ];
    let agent = Agent::traced(&crate::config(
        &top,
        "{name: sched, events: [cpu-clock, context-switches]}",
        sessions,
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
    ["work.c:", "mov"]
        .iter()
        .for_each(|text| _ = browser.wait_for("#function td", text));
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
    [
        ("#histograms", "level=dram"),
        ("#rankings", "Mean cycles"),
        ("#function h3", "delta"),
    ]
    .iter()
    .for_each(|(selector, text)| _ = browser.wait_for(selector, text));
}
