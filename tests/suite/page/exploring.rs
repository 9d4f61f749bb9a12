//! Search, tables, callers, spans and comparisons, and the page as one file.

use serde_json::json;

use super::browser::{Browser, DOWN, ENTER, ESCAPE, RIGHT};
use super::percent;
use crate::support::*;
use crate::{config, session};

/// Opens the file that `diff` writes for two folded profiles.
fn open_difference(old: &str, new: &str) -> (Browser, tempfile::TempDir) {
    let folder = folder();
    let [old, new] =
        [("old", old), ("new", new)].map(|(name, text)| write(folder.path().join(name), text));
    let page = folder.path().join("page.html").display().to_string();
    run(&[
        &binary(),
        "diff",
        "--format",
        "html",
        "--output",
        &page,
        &old,
        &new,
    ]);
    (Browser::open(&format!("file://{page}")), folder)
}

#[test]
fn a_difference_works_offline_by_keyboard_and_its_link_reopens_it() {
    need!("chromedriver");
    let hostile = "</script><img src=x>";
    let old = format!("main;parse;read 4000\nmain;send;read 4000\nmain;{hostile} 2000");
    let new = format!(
        "main;parse;read 3000\nmain;send;read 1000\nmain;send;walk;walk;walk 4000\nmain;{hostile} 2000"
    );
    let (browser, _folder) = open_difference(&old, &new);
    browser.wait_for("#flame button", hostile);
    assert_eq!(
        browser.rows("#rankings")[0][..6],
        ["+40.0%", "0.0%", "40.0%", "0.0%", "40.0%", "walk"]
    );
    assert_eq!(browser.rows("#rankings")[1][0], "−40.0%");
    assert_eq!(
        browser
            .evaluate("[document.images.length, performance.getEntriesByType('resource').length]"),
        json!([0, 0])
    );

    browser.press("/EA");
    browser.wait_for("#matched", "40.0% (4,000)");
    browser.evaluate("document.querySelector('#flame [tabindex=\"0\"]').focus()");
    browser.press(&[DOWN, DOWN, RIGHT, RIGHT, ENTER].concat());
    assert_eq!(
        browser
            .evaluate("[document.activeElement.textContent, document.activeElement.style.width]"),
        json!(["send", "100%"])
    );
    assert_eq!(
        browser.rows("#function .callees"),
        [["80.0%", "4,000", "walk"], ["20.0%", "1,000", "read"]]
    );

    browser.visit(&browser.address());
    browser.wait_for("#matched", "40.0%");
    assert!(!browser.texts("#flame button").contains(&"parse".into()));
    browser.click("#function a", "read");
    assert_eq!(
        browser.rows("#function .callers"),
        [["75.0%", "3,000", "parse"], ["25.0%", "1,000", "send"]]
    );
    browser.evaluate("document.querySelector('#flame button').focus()");
    browser.press(ESCAPE);
    browser.wait_for("#flame button", "parse");
    browser.go("function=walk");
    assert_eq!(
        browser.rows("#function .callees"),
        [["100.0%", "4,000", "walk"]]
    );
}

#[test]
fn fifty_thousand_stacks_make_few_elements_and_every_function_can_be_opened() {
    need!("chromedriver");
    let line = |index: u32| {
        format!(
            "main;a{};b{};c{};leaf{index} 1\n",
            index % 7,
            index % 101,
            index % 997
        )
    };
    let stacks: String = (0..50_000).map(line).collect();
    let (browser, _folder) = open_difference(&stacks, &stacks);
    browser.wait_for("#profile", "50,000 samples");
    assert!(
        browser
            .evaluate("document.querySelectorAll('*').length")
            .as_u64()
            .unwrap()
            < 5000
    );
    browser.go("function=leaf49999&search=leaf4999");
    browser.wait_for("#function", "in 1 samples");
    browser.wait_for("#matched", "(11)");
}

#[test]
fn figures_are_true_and_have_their_units() {
    need!("chromedriver");
    let agent = Agent::start(crate::NOTHING);
    let browser = Browser::open(&agent.url);
    browser.wait_for("#profile", "no sampling session");
    for (call, text) in [
        ("formatNumber(19748)", "19,748"),
        ("formatNumber(123456789012)", "123,456,789,012"),
        ("formatNumber(0.123456)", "0.1235"),
        ("formatSeries({value: 12.16e9, unit: 'ns'})", "12.16 s"),
        ("formatSeries({value: 7, unit: '{event}'})", "7 events"),
        ("formatSeconds(0.010124, UPWARDS)", "10.13 ms"),
        ("formatSeconds(0.001024, UPWARDS)", "1.024 ms"),
        ("formatWeight(3e6, 'nanoseconds')", "3 ms"),
    ] {
        assert_eq!(browser.evaluate(call), text);
    }
}

#[test]
fn a_profile_as_one_file_has_self_and_total_time() {
    need!("root", "chromedriver");
    let folder = folder();
    let page = folder.path().join("page.html").display().to_string();
    run(&[
        &binary(),
        "profile",
        "--format",
        "html",
        "-o",
        &page,
        "--",
        &work(),
        "spin",
        "1",
    ]);
    let browser = Browser::open(&format!("file://{page}#sort=total&search=outer"));
    browser.wait_for("#rankings", "Total time");
    let outer = &browser.rows("#rankings")[0];
    assert!(
        percent(&outer[0]) < 5.0 && percent(&outer[1]) > 80.0,
        "{outer:?}"
    );
}

#[test]
fn the_timeline_picks_a_span_and_spans_cgroups_and_threads_are_told_apart() {
    need!("root", "chromedriver");
    let top = Cgroup::new();
    let (web, batch) = (top.child("web.service"), top.child("batch.service"));
    let agent = Agent::start(&config(
        &top,
        "",
        &session("cpu", "frequency: 499, stacks: true"),
    ));
    let _batch = batch.start(&[&work(), "spin", "60"]);
    web.run(&[&work(), "delta", "4"]);
    web.run(&[&work(), "threads", "4"]);
    agent.process.signal(rustix::process::Signal::USR1);
    let browser = Browser::open(&format!("{}/#cgroup={}&from=0", agent.url, web.path));
    let has = |function: &str| browser.texts("#flame button").contains(&function.into());
    browser.wait_for("#flame button", "delta");
    browser.drag(".timeline", 0.7, 0.99);
    until("only the span's functions", || has("beta") && !has("delta"));
    assert!(browser.address().contains("until=20"));

    browser.evaluate("document.querySelector('[name=by]').focus()");
    browser.press("t");
    browser.wait_for("#flame button", "writer");
    browser.visit(&browser.address());
    browser.click("#flame button", "reader");
    assert!(has("alpha") && !has("beta"));

    browser.go(&format!("cgroup={}&from=0", web.path));
    browser.wait_for("#flame button", "delta");
    browser.drag(".timeline", 0.6, 0.99);
    browser.click("#timeline a", "Compare with the span before");
    browser.wait_for("#profile", "normalised by");
    assert_eq!(browser.texts("#rankings tr:has(.shrank) a")[0], "delta");

    browser.go(&format!(
        "cgroup={}&base_cgroup={}&from=0",
        batch.path, web.path
    ));
    browser.wait_for("#rankings tr:has(.grew)", "alpha");
}
