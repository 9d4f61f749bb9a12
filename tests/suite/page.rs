//! The status page, in headless Chromium.

mod browser;
mod exploring;
mod staying_true;

pub use browser::Browser;
use serde_json::json;

use crate::support::*;

/// The number in a cell such as `12.5%`.
fn percent(cell: &str) -> f64 {
    cell.trim_matches(['<', '%']).parse().unwrap()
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
    let levels = browser.rows("#function .levels");
    let order = ["l1", "l2", "l3", "peer", "dram", "remote"];
    let places = levels
        .iter()
        .filter_map(|row| order.iter().position(|level| *level == row[0]));
    assert!(levels.len() > 1 && places.is_sorted(), "{levels:?}");
    let shares = levels.iter().map(|row| percent(&row[1]));
    assert_near("the levels' shares", shares.sum(), 100.0, 0.01);
}
