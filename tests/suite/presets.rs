//! Presets against made-up sysfs trees, and against the vendors' own codes and formulas.

use std::collections::BTreeSet;

use pmuscope::config::Preset;
use pmuscope::events::Resolver;
use pmuscope::host::Host;
use pmuscope::syntax::Formula;
use serde_json::Value;

use crate::support::fake::{INTEL_CORE, Tree};
use crate::support::*;

pub const TOPDOWN_ALIASES: &str = "slots=event=0,umask=4 topdown-retiring=event=0,umask=0x80 topdown-bad-spec=event=0,umask=0x81 \
                                   topdown-fe-bound=event=0,umask=0x82 topdown-be-bound=event=0,umask=0x83";

fn intel(model: u32) -> Tree {
    let tree = Tree::x86("0-1", "GenuineIntel", 6, model);
    tree.pmu(
        if model == 0x97 { "cpu_core" } else { "cpu" },
        4,
        if model == 0x97 { "cpus=0" } else { "" },
        INTEL_CORE,
        TOPDOWN_ALIASES,
    );
    tree.pmu("uncore_imc_0", 20, "cpumask=0", INTEL_CORE, "");
    tree
}

fn zen(family: u32, model: u32) -> Tree {
    let tree = Tree::x86("0-1", "AuthenticAMD", family, model);
    tree.pmu("cpu", 4, "", "event=config:0-7,32-35 umask=config:8-15", "")
        .pmu(
            "amd_umc_0",
            20,
            "cpumask=0",
            "event=config:0-7 rdwrmask=config:8-9",
            "",
        );
    tree
}

fn kunpeng(part: u64) -> Tree {
    let (tree, event) = (
        Tree::arm(2, 0x481F_0000 | part << 4),
        "event=config:0-16 tt_core=config1:0-7 port=config2:0-15",
    );
    tree.pmu(
        "hisi_sccl1_ddrc0",
        20,
        "cpumask=0",
        event,
        "flux_rd=event=1 flux_wr=event=0",
    )
    .pmu("hisi_sccl1_hha2", 21, "cpumask=0", event, "");
    tree.pmu("hisi_sccl1_l3c0", 22, "cpumask=0", event, "").pmu(
        "hisi_pcie0_core1",
        23,
        "cpumask=0",
        event,
        "",
    );
    tree
}

/// A count that depends only on the PMU and the code, so that two formulas agree only if their events do.
fn count(resolver: &Resolver, event: &str) -> f64 {
    let generic = match event {
        "CPU_CYCLES" | "CPU_CLK_UNHALTED.THREAD" => "cycles",
        "INST_RETIRED" | "INST_RETIRED.ANY" => "instructions",
        other => other,
    };
    count_of(resolver, &generic.parse().unwrap())
}

fn count_of(resolver: &Resolver, event: &pmuscope::syntax::EventSpec) -> f64 {
    let attr = resolver
        .resolve(event)
        .unwrap_or_else(|problem| panic!("{}: {problem}", event.label))[0]
        .attr;
    f64::from(
        crc32fast::hash(format!("{} {:?}", attr.pmu, attr.config).as_bytes()) % 100_000 + 1000,
    )
}

/// Every metric of every preset that the chip has.
fn metrics(host: &Host, resolver: &Resolver) -> std::collections::BTreeMap<String, f64> {
    let mut values = std::collections::BTreeMap::new();
    for recipe in Preset::ALL
        .iter()
        .filter_map(|preset| preset.recipe(host.machine.chip).ok())
    {
        let input = |name: &str| {
            Some(
                recipe
                    .events
                    .iter()
                    .find(|event| event.label == name)
                    .map_or(1.0, |event| count_of(resolver, event)),
            )
        };
        values.extend(
            recipe
                .derived
                .iter()
                .map(|(name, formula)| (name.clone(), formula.evaluate(input).unwrap())),
        );
    }
    values
}

fn vendors(resolver: &Resolver, formula: &str) -> f64 {
    let input = |name: &str| {
        Some(if name == Formula::DURATION {
            1.0
        } else {
            count(resolver, name)
        })
    };
    formula.parse::<Formula>().unwrap().evaluate(input).unwrap()
}

fn json(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(data("vendor").join(file)).unwrap()).unwrap()
}

#[track_caller]
fn assert_same(what: &str, ours: f64, theirs: f64) {
    assert!(
        (ours - theirs).abs() <= 1e-9 * theirs.abs(),
        "{what}: {ours} against {theirs}"
    );
}

#[test]
fn every_chip_has_its_presets_under_the_same_names() {
    const SPLIT: &str = "frontend_bound backend_bound retiring bad_speculation";
    let neoverse = [0xd49, 0xd8e, 0xd40, 0xd4f, 0xd84].map(|part| {
        (
            Tree::arm(1, 0x410F_0000 | part << 4),
            format!("{SPLIT} dtlb_mpki llc_mpki"),
        )
    });
    let x86 = [
        intel(0x6a),
        intel(0x8f),
        intel(0xad),
        zen(25, 0x11),
        zen(26, 0x02),
    ]
    .map(|tree| (tree, format!("{SPLIT} dtlb_mpki read_bytes_per_second")));
    let others = [
        (
            Tree::arm(1, capture::MIDR),
            "backend_stalled_cycles itlb_mpki".into(),
        ),
        (intel(0x97), SPLIT.into()),
        (
            kunpeng(0xd01),
            format!("{SPLIT} dtlb_mpki write_bytes_per_second l3_miss_ratio cross_socket_ratio"),
        ),
        (
            kunpeng(0xd02),
            "l3_latency_ns rx_read_bytes_per_second".into(),
        ),
        (Tree::x86("0", "GenuineIntel", 6, 0x3f), "llc_mpki".into()),
    ];
    for (tree, expected) in neoverse.into_iter().chain(x86).chain(others) {
        let host = tree.host();
        let values = metrics(&host, &Resolver::new(&host, &[]));
        assert!(
            format!("ipc l1d_mpki branch_mpki {expected}")
                .split(' ')
                .all(|name| values.contains_key(name)),
            "{:?}: {values:?}",
            host.machine.chip
        );
    }
}

#[test]
fn arm_presets_are_arms_own_formulas_on_arms_own_codes() {
    need!("data");
    let renamed = [
        ("l1d_mpki", "l1d_cache_mpki"),
        ("l2_mpki", "l2_cache_mpki"),
        ("llc_mpki", "ll_cache_read_mpki"),
        ("llc_miss_ratio", "ll_cache_read_miss_ratio"),
        ("branch_miss_ratio", "branch_misprediction_ratio"),
    ];
    for chip in ["n1", "n2", "n2-r0p3", "n3", "v1", "v2", "v3"] {
        let (file, table) = (
            [data(&format!("vendor/neoverse-{chip}.json"))],
            json(&format!("neoverse-{chip}.json")),
        );
        let field = |name: &str| {
            pmuscope::syntax::number(
                table["product_configuration"][name]
                    .to_string()
                    .trim_matches('"'),
            )
            .unwrap()
        };
        let tree = Tree::arm(
            1,
            0x410F_0000
                | field("major_revision") << 20
                | field("part_num") << 4
                | field("minor_revision"),
        );
        let host = tree.host();
        let resolver = Resolver::new(&host, &file);
        let values = metrics(&host, &resolver);
        assert!(values.len() >= 11);
        for (name, ours) in values {
            let theirs = &table["metrics"][renamed
                .iter()
                .find(|pair| pair.0 == name)
                .map_or(&*name, |pair| pair.1)];
            let percent = if theirs["units"].as_str().unwrap().contains("percent") {
                100.0
            } else {
                1.0
            };
            assert_same(
                &format!("{chip} {name}"),
                ours * percent,
                vendors(&resolver, theirs["formula"].as_str().unwrap()),
            );
        }
    }
}

#[test]
fn intel_presets_are_intels_own_formulas_on_intels_own_codes() {
    need!("data");
    for (chip, model, files) in [
        ("icelakex", 0x6a, &["core"][..]),
        ("sapphirerapids", 0x8f, &["core", "uncore"]),
    ] {
        let (tree, table) = (intel(model), json(&format!("{chip}_metrics_perf.json")));
        let (host, files): (_, Vec<_>) = (
            tree.host(),
            files
                .iter()
                .map(|kind| data(&format!("vendor/{chip}_{kind}.json")))
                .collect(),
        );
        let resolver = Resolver::new(&host, &files);
        let ours = metrics(&host, &resolver);
        let theirs = |name: &str| {
            vendors(
                &resolver,
                table
                    .as_array()
                    .unwrap()
                    .iter()
                    .find(|metric| metric["MetricName"] == name)
                    .unwrap()["MetricExpr"]
                    .as_str()
                    .unwrap(),
            )
        };
        assert_same("ipc", ours["ipc"], 1.0 / theirs("cpi"));
        assert_same(
            "dtlb",
            ours["dtlb_mpki"],
            1000.0 * (theirs("dtlb_2nd_level_load_mpi") + theirs("dtlb_2nd_level_store_mpi")),
        );
        [
            ("l1d_mpki", "l1d_mpi"),
            ("l2_mpki", "l2_mpi"),
            ("itlb_mpki", "itlb_2nd_level_mpi"),
        ]
        .iter()
        .for_each(|(own, name)| assert_same(own, ours[*own], 1000.0 * theirs(name)));
        assert_same(
            "llc",
            ours["llc_miss_ratio"],
            vendors(
                &resolver,
                "LONGEST_LAT_CACHE.MISS / LONGEST_LAT_CACHE.REFERENCE",
            ),
        );
        let codes = |events: Vec<f64>| {
            events
                .into_iter()
                .map(|count| count as u64)
                .collect::<BTreeSet<_>>()
        };
        let topdown = codes(
            Preset::Topdown
                .recipe(host.machine.chip)
                .unwrap()
                .events
                .iter()
                .map(|event| count_of(&resolver, event))
                .collect(),
        );
        let named: &[_] = if model == 0x6a {
            &[
                "TOPDOWN.SLOTS",
                "INT_MISC.UOP_DROPPING",
                "INT_MISC.CLEARS_COUNT",
            ]
        } else {
            &["TOPDOWN.SLOTS", "INT_MISC.UOP_DROPPING"]
        };
        assert!(
            codes(named.iter().map(|name| count(&resolver, name)).collect()).is_subset(&topdown),
            "{chip}"
        );
        if files.len() == 2 {
            ["read", "write"].iter().for_each(|way| {
                assert_same(
                    way,
                    ours[&format!("{way}_bytes_per_second")],
                    1e6 * theirs(&format!("memory_bandwidth_{way}")),
                )
            });
        }
    }
}
