//! Files whose tables are costly to read: the store sheds, counts it, and keeps naming the others.

use pmuscope::config::SymbolDepth;
use pmuscope::symbols::{ModuleStore, NameRequest, UnwindAnswer};

use super::store::*;
use crate::support::*;

#[test]
fn dwarf_of_countless_units_costs_only_its_lines() {
    need!("perl", "objcopy");
    let (store, program) = (store(), big_tables("units"));
    let asked = vec![
        at(&open(&store, &program, 1), &[symbol(&program, "main").0]),
        at(&open(&store, &work(), 2), &[alpha()]),
    ];
    let names = store.name(NameRequest {
        depth: SymbolDepth::Dwarf,
        ..request(asked, PATIENT)
    });
    let main = symbol(&program, "main").0;
    assert_eq!(function_at(&names.modules[0], main), "main");
    assert_eq!(functions(&names)[1], "alpha");
    assert!(!names.modules[1].symbol(alpha()).lines.is_empty());
    assert_eq!(names.dropped, [("symbol_limit", 1)]);
    assert!(names.problems[0].cause.contains("units has no lines"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_table_that_does_not_fit_costs_only_its_own_names_until_the_limit_is_raised() {
    need!("perl");
    let (store, program) = (store(), big_tables("symbols"));
    let asked = vec![
        at(&open(&store, &program, 1), &[0x8_0000]),
        at(&open(&store, &work(), 1), &[alpha()]),
    ];
    let names = store.name(request(asked.clone(), PATIENT));
    assert_eq!(function_at(&names.modules[0], 0x8_0000), "[unknown]");
    assert_eq!(functions(&names)[1], "alpha");
    assert_eq!(names.dropped, [("symbol_limit", 1)]);
    store.configure(pmuscope::symbols::Settings {
        memory: 64 << 20,
        ..pmuscope::symbols::Settings::live(&Default::default())
    });
    let names = store.name(request(asked, PATIENT));
    assert!(function_at(&names.modules[0], 0x8_0000).starts_with('f') && names.dropped.is_empty());
}

#[test]
#[cfg(target_arch = "x86_64")]
fn cgroups_with_too_many_names_leave_another_its_share() {
    need!("perl");
    let (store, folder) = (store(), folder());
    let offsets: Vec<_> = (0x2000..0x40000).step_by(9).collect();
    let mut asked = Vec::new();
    for cgroup in 0..5 {
        let copy = format!("{}/{cgroup}", folder.path().display());
        std::fs::copy(big_tables("many-names"), &copy).unwrap();
        asked.push(at(&open(&store, &copy, cgroup), &offsets));
    }
    asked.push(at(&open(&store, &work(), 5), &[alpha()]));
    let names = store.name(request(asked, PATIENT));
    assert_eq!(functions(&names)[5], "alpha");
    assert_eq!(names.dropped, [("symbol_limit", 5)]);
    let modules = names.modules.iter();
    let bytes: usize = modules
        .flat_map(|module| offsets.iter().map(|offset| module.symbol(*offset)))
        .filter_map(|symbol| Some(symbol.function.as_ref()?.len()))
        .sum();
    assert!((1 << 20..6 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn a_cgroup_with_many_files_evicts_only_its_own_tables() {
    let (store, folder) = (store_of(16 << 10), folder());
    let modest_path = copy_of_work(&folder, "modest");
    let modest = open(&store, &modest_path, 1);
    let offset = alpha();
    assert_eq!(name_at(&store, &modest, offset), "alpha");
    // From here on only the kept table can name it.
    write(&modest_path, "");
    for index in 0..30 {
        let module = open(&store, &copy_of_work(&folder, &index.to_string()), 2);
        assert_eq!(name_at(&store, &module, offset), "alpha");
        assert!(store.memory() <= 16 << 10);
    }
    assert_eq!(name_at(&store, &modest, offset), "alpha");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_agent_stays_within_128_mib_beside_big_tables() {
    need!("root", "perl", "objcopy");
    let programs = ["units", "names"].map(big_tables);
    let rig = super::Rig::narrowed("frequency: 9999, symbols: dwarf");
    let units = rig.start("units", &format!("exec {}", programs[0]));
    let names = rig.start("names", &format!("exec {}", programs[1]));
    rig.expect(&units.1, "main", "units");
    rig.expect(&names.1, "xxxx", "names");
    rig.check("other", "exec $work spin 60", "alpha", "work");
    for _ in 0..4 {
        rig.agent.after_run("cpu");
    }
    assert!(rig.agent.scrape().dropped("symbol_limit") > 0.0);
    let peak = rig.agent.process.mebibytes("VmHWM");
    println!("peak: {peak} MiB");
    assert!(peak < 128.0, "{peak} MiB");
}

#[test]
fn unwind_tables_that_push_each_other_out_are_not_read_without_end() {
    let folder = folder();
    let functions = ".rept 150000\n.cfi_startproc\nret\n.cfi_endproc\n.endr\n";
    let source = write(folder.path().join("functions.s"), functions);
    let copies = ["one.so", "other.so"].map(|name| {
        let path = folder.path().join(name).display().to_string();
        run(&["cc", "-shared", "-nostdlib", "-o", &path, &source]);
        path
    });
    let is_given = |store: &ModuleStore, path: &str| {
        let key = key(std::process::id(), path, inode_of(path));
        match store.request_unwind_table(key, None).recv().unwrap() {
            UnwindAnswer::Lost(reason, _) => {
                assert_eq!(reason, "symbol_limit");
                false
            }
            UnwindAnswer::Kept(_) | UnwindAnswer::Owned(_) => true,
        }
    };
    let roomy = store();
    assert!(is_given(&roomy, &copies[0]));
    until("the table's size", || roomy.memory() > 0);
    let store = store_of(roomy.memory() * 3 / 2);

    let in_turns = |store| Vec::from_iter((0..40).map(|turn| is_given(store, &copies[turn % 2])));
    assert_eq!(in_turns(&roomy), [true; 40]);
    let answers = in_turns(&store);
    assert_eq!(answers[..4], [true; 4]);
    assert!(answers.contains(&false));

    store.configure(pmuscope::symbols::Settings::live(&Default::default()));
    assert_eq!(in_turns(&store), [true; 40]);
}
