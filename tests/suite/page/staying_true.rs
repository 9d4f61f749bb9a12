//! The page while the node changes under it, and on waits.

use rustix::process::Signal;
use serde_json::json;

use super::browser::Browser;
use crate::support::*;
use crate::{config, session};

fn sampling(top: &Cgroup) -> String {
    config(
        top,
        "",
        &session("cpu", "frequency: 199, stacks: true, window: 3s"),
    )
}

#[test]
fn it_updates_by_itself_keeps_the_readers_place_and_marks_what_has_ended() {
    need!("root", "chromedriver");
    let top = Cgroup::new();
    let (brief, lasting) = (top.child("brief.service"), top.child("lasting.service"));
    let agent = Agent::start(&sampling(&top));
    let job = brief.start(&[&work(), "spin", "120"]);
    let browser = Browser::open(&agent.url);
    browser.emulate_width(1300);
    eventually("its cores", || {
        let rows = browser.rows("#cgroups");
        let is_first = |row: &Vec<String>| {
            row[1] == "brief.service"
                && row[0]
                    .parse()
                    .is_ok_and(|cores: f64| (0.05..1.1).contains(&cores))
        };
        rows.get(1)
            .is_some_and(is_first)
            .then_some(())
            .ok_or(format!("{rows:?}"))
    });
    browser.click("#cgroups a", "brief.service");
    let link = browser.wait_for("#rankings a", "alpha");
    browser.evaluate(&format!("({link}.focus(), document.body.style.paddingBottom = '200vh', rankings.scrollIntoView(), scrollBy(0, 2))"));
    let place = "[Math.round(rankings.getBoundingClientRect().top / 8), document.activeElement.textContent]";
    let shown = browser.texts("#profile h3");
    until("a newer profile", || browser.texts("#profile h3") != shown);
    assert_eq!(browser.evaluate(place), json!([0, "alpha"]));
    browser.wait_for("#age", "Updated");

    drop(job);
    drop(brief);
    browser.wait_for("#reason", "has ended");
    let names = browser.texts("#cgroups td:last-child");
    assert_eq!(names[1..], ["lasting.service", "brief.service ended"]);
    browser.wait_for("#profile", "It has no samples");
    browser.click("#reason a", "all that is kept");
    browser.wait_for("#flame button", "alpha");

    browser.go(&format!("cgroup={}", lasting.path));
    browser.wait_for("#profile", "it was idle");
    browser.go(&format!("cgroup={}/absent", top.path));
    browser.wait_for("#reason", "no such cgroup");
    browser.go("from=yesterday");
    browser.wait_for("#reason", "is not a time");
    browser.go("");
    agent.process.signal(Signal::USR1);
    browser.wait_for("#notices", "paused");
    agent.reload("sesions: []");
    browser.wait_for("#notices", "the old one still runs");
    browser.wait_for("#notices", "sesions");
}

#[test]
fn while_the_agent_hangs_no_old_view_stands_under_a_new_address() {
    need!("root", "chromedriver");
    let top = Cgroup::new();
    let (one, other) = (top.child("one.service"), top.child("other.service"));
    let _jobs = [
        one.start(&[&work(), "spin", "120"]),
        other.start(&[&work(), "delta", "120"]),
    ];
    let agent = Agent::start(&sampling(&top));
    let browser = Browser::open(&format!("{}/#cgroup={}", agent.url, one.path));
    browser.wait_for("#flame button", "alpha");

    agent.process.signal(Signal::STOP);
    browser.click("#cgroups a", "other.service");
    assert_eq!(browser.texts("#reason"), ["Loading…"]);
    assert!(browser.texts("#flame button, #profile a").is_empty());
    browser.wait_for("#error", "did not answer");
    browser.wait_for("#age", "Stale");
    agent.process.signal(Signal::CONT);
    browser.wait_for("#flame button", "delta");
    assert_eq!(browser.texts("#error"), [""]);

    // The first cgroup's answers now come late, and cannot be called off.
    browser.evaluate(
        "(window.fetch = ((real) => async (url) => {
            const response = await real(url);
            if (url.href.includes('one.service')) {
                await new Promise((resolve) => setTimeout(resolve, 1500));
                window.late = (window.late ?? 0) + 1;
            }
            return response;
        })(fetch), 0)",
    );
    browser.click("#cgroups a", "one.service");
    browser.click("#cgroups a", "other.service");
    until("the late answers", || {
        browser.evaluate("window.late >= 2") == true
    });
    pause(2000);
    browser.wait_for("#flame button", "delta");
    assert!(!browser.texts("#flame button").contains(&"alpha".into()));
    assert_eq!(
        browser.evaluate("document.querySelector('#profile a').href.includes('other.service')"),
        true
    );
}

#[test]
fn waits_and_calls_are_ranked_by_time_within_the_chosen_span_and_fit_a_phone() {
    need!("root", "chromedriver", "unshare", "taskset");
    let (_alone, top) = (alone(), Cgroup::new());
    let (victim, culprit) = (top.child("a/web.service"), top.child("b/web.service"));
    let sessions = [
        session("cpu", ""),
        session("runqueue", ""),
        session("syscall", ""),
    ]
    .join(", ");
    let agent = Agent::traced(&config(&top, "", &sessions).replace("/*'", "/*/*'"));
    let hog = culprit.start(&[
        "taskset",
        "-c",
        "0",
        "nice",
        "-n",
        "-20",
        &work(),
        "spin",
        "60",
    ]);
    victim.run(&["taskset", "-c", "0", &work(), "spin", "3"]);
    drop(hog);
    victim.run(&[&work(), "naps", "200"]);
    agent.after_run("syscall");

    let browser = Browser::open(&format!("{}/#cgroup={}&from=0", agent.url, top.path));
    browser.wait_for("#waits h3", "sampled");
    let waits = browser.rows("#waits");
    assert_eq!(waits[0][1], format!("web.service ({})", victim.path));
    assert!(
        waits[0][0].ends_with(" s")
            && waits[0][4].starts_with(&format!("web.service ({})", culprit.path)),
        "{waits:?}"
    );

    browser.go(&format!("cgroup={}&from=0", victim.path));
    browser.wait_for("#histograms", "clock_nanosleep");
    let calls = browser.rows("#histograms");
    let naps = calls
        .iter()
        .find(|row| row[0].starts_with("syscall="))
        .unwrap();
    assert_eq!([&naps[0], &naps[2]], ["syscall=clock_nanosleep", "200"]);
    assert!(
        naps[3].ends_with(" ms") && figure(&naps[3], "") >= 3.0,
        "{naps:?}"
    );
    assert!(
        browser
            .texts("#histograms figcaption")
            .iter()
            .all(|caption| caption.contains("sampled"))
    );

    browser.emulate_width(360);
    for size in ["100%", "200%"] {
        browser.evaluate(&format!(
            "document.documentElement.style.fontSize = '{size}'"
        ));
        assert!(
            browser
                .evaluate("document.documentElement.scrollWidth")
                .as_u64()
                .unwrap()
                <= 360,
            "{size}"
        );
    }

    browser.go(&format!("cgroup={}", victim.path));
    browser.wait_for("#profile", "it was idle");
    assert!(browser.texts("#histograms figure").is_empty());
}
