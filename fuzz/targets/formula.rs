//! Formulas, which give a finite value or none.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(formula) = text.parse::<pmuscope::syntax::Formula>() {
        let value = formula.evaluate(|name| Some(name.len() as f64 - 1.0));
        assert!(value.is_none_or(f64::is_finite));
    }
});
