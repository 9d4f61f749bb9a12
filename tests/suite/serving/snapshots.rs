//! What a scrape shows of the series limit and of new counters, and that it changes neither.

use std::collections::BTreeMap;

use crate::support::fake::{Machine, Tree};
use crate::support::*;
use crate::{config, session};

#[test]
fn a_source_that_the_series_limit_cuts_is_degraded_and_scrapes_do_not_add_to_the_count() {
    let tree = Tree::arm(8, capture::MIDR);
    let machine = Machine::new(6, |_| 100.0);
    let agent = tree.agent(
        &machine,
        "counters: [{name: wide, per: cpu, events: [cs, faults]}]\nsessions: []\ninterval: 1h\nlimits: {series: 20}",
    );
    let first = agent.scrape();
    assert!(first.0.len() <= 20, "{first:?}");
    assert_eq!(first.state("wide"), "degraded");
    assert!(agent.problems().contains("raise `limits.series`"));
    assert!(first.dropped("series_limit") > 0.0);
    for _ in 0..5 {
        let shed = agent.fresh().dropped("series_limit");
        assert_eq!(shed, first.dropped("series_limit"));
    }
}

#[test]
fn shed_lines_are_counted_while_no_one_scrapes() {
    let tree = Tree::arm(8, capture::MIDR);
    let machine = Machine::new(6, |_| 100.0);
    let agent = tree.agent(
        &machine,
        "counters: [{name: wide, per: cpu, events: [cs, faults]}]\nsessions: []\ninterval: 1s\nlimits: {series: 20}",
    );
    let first = agent.scrape().dropped("series_limit");
    pause(4500);
    // A count that only the two scrapes had made would be twice the first.
    assert!(agent.scrape().dropped("series_limit") > 2.0 * first);
}

/// Checks that each function's counter is 0 at first and never falls, and returns the last values' sum.
#[track_caller]
fn assert_counters_rise_from_zero<'a>(samples: impl Iterator<Item = &'a Sample>) -> f64 {
    let mut last = BTreeMap::new();
    for sample in samples {
        match last.insert(&sample.labels, sample.value) {
            None => assert_eq!(sample.value, 0.0, "{sample:?}"),
            Some(before) => assert!(sample.value >= before, "{sample:?} after {before}"),
        }
    }
    last.values().sum()
}

#[test]
fn a_functions_counter_starts_at_zero_for_a_scraper_and_for_a_cumulative_push() {
    need!("root");
    const SECONDS: &str = "function_cpu_seconds_total";
    let top = Cgroup::new();
    let job = top.child("job");
    let _spinner = job.start(&[&work(), "spin", "60"]);
    let collector = Collector::start(&[]);
    let push = format!("otlp: {{endpoint: '{}', interval: 300ms}}", collector.url);
    let agent = Agent::start(&(config(&top, "", &session("cpu", "")) + &push));
    let alpha = [job.label(), ("function", "alpha")];
    until("pushed seconds", || {
        collector.taken().sum(SECONDS, &alpha) > 0.0
    });
    assert_counters_rise_from_zero(collector.taken().all(SECONDS, &alpha).into_iter());

    // What the push has sent does not count for scrapers.
    let scrapes = [agent.scrape(), agent.fresh()];
    let scraped = scrapes
        .iter()
        .flat_map(|metrics| metrics.all(SECONDS, &alpha));
    assert!(assert_counters_rise_from_zero(scraped) > 0.0);
}
