//! Formulas over event counts: `+ - * /`, parentheses, `min` and `max`.

use std::str::FromStr;

const MAX_LEN: usize = 2048;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Number(f64),
    Input(String),
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
}

/// A formula in postfix order.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula(Vec<Step>);

impl Formula {
    /// The input that stands for the length of the window, in seconds.
    pub const DURATION: &str = "duration_time";

    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|step| {
            if let Step::Input(name) = step {
                Some(name.as_str())
            } else {
                None
            }
        })
    }

    /// A missing input or a zero divisor gives no value.
    pub fn evaluate(&self, input: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let mut stack = Vec::with_capacity(8);
        for step in &self.0 {
            let value: f64 = match step {
                Step::Number(number) => *number,
                Step::Input(name) => input(name)?,
                operator => {
                    let (right, left): (f64, f64) = (stack.pop()?, stack.pop()?);
                    match operator {
                        Step::Add => left + right,
                        Step::Subtract => left - right,
                        Step::Multiply => left * right,
                        Step::Divide => left / right,
                        Step::Min => left.min(right),
                        _ => left.max(right),
                    }
                }
            };
            stack.push(value.is_finite().then_some(value)?);
        }
        stack.pop()
    }
}

struct Parser<'a> {
    rest: &'a str,
    steps: Vec<Step>,
}

impl Parser<'_> {
    fn eat(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        self.rest
            .strip_prefix(symbol)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn expect(&mut self, symbol: char) -> Result<(), String> {
        if self.eat(symbol) {
            Ok(())
        } else {
            Err(format!("expected {symbol}"))
        }
    }

    fn chain(
        &mut self,
        depth: usize,
        operators: [(char, Step); 2],
        operand: fn(&mut Self, usize) -> Result<(), String>,
    ) -> Result<(), String> {
        operand(self, depth)?;
        while let Some((_, step)) = operators.iter().find(|(symbol, _)| self.eat(*symbol)) {
            operand(self, depth)?;
            self.steps.push(step.clone());
        }
        Ok(())
    }

    fn sum(&mut self, depth: usize) -> Result<(), String> {
        self.chain(
            depth,
            [('+', Step::Add), ('-', Step::Subtract)],
            Self::product,
        )
    }

    fn product(&mut self, depth: usize) -> Result<(), String> {
        self.chain(
            depth,
            [('*', Step::Multiply), ('/', Step::Divide)],
            Self::atom,
        )
    }

    fn atom(&mut self, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("nested more than {MAX_DEPTH} deep"));
        }
        if self.eat('(') {
            self.sum(depth + 1)?;
            return self.expect(')');
        }
        if self.eat('-') {
            self.steps.push(Step::Number(0.0));
            self.atom(depth + 1)?;
            self.steps.push(Step::Subtract);
            return Ok(());
        }
        let end = self
            .rest
            .find(|c: char| !c.is_alphanumeric() && !"_.-:".contains(c))
            .unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        let step = match (word.to_ascii_lowercase().as_str(), word.parse::<f64>()) {
            ("", _) => return Err("expected a number, an event or (".into()),
            (_, Ok(number)) if number.is_finite() => Step::Number(number),
            (function @ ("min" | "max"), _) if self.eat('(') => {
                for closer in [',', ')'] {
                    self.sum(depth + 1)?;
                    self.expect(closer)?;
                }
                if function == "min" {
                    Step::Min
                } else {
                    Step::Max
                }
            }
            _ => Step::Input(word.to_owned()),
        };
        self.steps.push(step);
        Ok(())
    }
}

impl FromStr for Formula {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LEN {
            return Err(format!("a formula has at most {MAX_LEN} bytes"));
        }
        let mut parser = Parser {
            rest: text,
            steps: Vec::new(),
        };
        let ended = parser.sum(0).and_then(|()| {
            if parser.rest.is_empty() {
                Ok(())
            } else {
                Err("expected an operator".into())
            }
        });
        let at = text[..text.len() - parser.rest.len()].chars().count() + 1;
        ended
            .map(|()| Self(parser.steps))
            .map_err(|reason| format!("formula {text:?}: {reason} at character {at}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Option<f64> {
        let input = |name: &str| {
            [("page-faults", 6.0), ("a.b", 2.0), ("zero", 0.0)]
                .iter()
                .find(|e| e.0 == name)
                .map(|e| e.1)
        };
        text.parse::<Formula>().unwrap().evaluate(input)
    }

    #[test]
    fn a_minus_inside_a_word_belongs_to_the_name() {
        assert_eq!(value("page-faults - a.b * 2"), Some(2.0));
        assert_eq!(value("page-faults / a.b / 3 * 1e-3 "), Some(0.001));
        assert_eq!(value("max(0, -(1 + a.b))"), Some(0.0));
    }

    #[test]
    fn a_missing_input_or_zero_divisor_gives_no_value() {
        for text in ["missing + 1", "1 / zero", "min(1, 1 / zero)", "zero / zero"] {
            assert_eq!(value(text), None, "{text}");
        }
    }

    #[test]
    fn errors_have_a_position_and_nesting_a_limit() {
        assert!(
            "1 + * 2"
                .parse::<Formula>()
                .unwrap_err()
                .ends_with("character 5")
        );
        assert!(
            "(".repeat(2000)
                .parse::<Formula>()
                .unwrap_err()
                .contains("nested")
        );
    }

    #[test]
    fn parentheses_around_any_formula_change_nothing() {
        for text in crate::syntax::jumbles(&[
            "a.b", "1", " ", "+", "-", "*", "/", "(", ")", "max(", ",", "é",
        ]) {
            if text.parse::<Formula>().is_ok() {
                assert_eq!(value(&text), value(&format!("({text})")), "{text}");
            }
        }
    }
}
