//! Formulas over event counts: `+ - * /`, parentheses, `min` and `max`.

use std::str::FromStr;

const MAX_LEN: usize = 2048;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Number(f64),
    Input(String),
    Operator(Operator),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
}

impl Operator {
    fn apply(self, left: f64, right: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Min => left.min(right),
            Self::Max => left.max(right),
        }
    }
}

/// A formula in postfix order.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula(Vec<Step>);

impl Formula {
    /// The input that stands for the length of the window, in seconds.
    pub const DURATION: &str = "duration_time";

    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|step| match step {
            Step::Input(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// A missing input or a zero divisor gives no value.
    pub fn evaluate(&self, input: impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let mut stack = Vec::with_capacity(8);
        for step in &self.0 {
            let value: f64 = match step {
                Step::Number(number) => *number,
                Step::Input(name) => input(name)?,
                Step::Operator(operator) => {
                    let right = stack.pop()?;
                    let left = stack.pop()?;
                    operator.apply(left, right)
                }
            };
            if !value.is_finite() {
                return None;
            }
            stack.push(value);
        }
        stack.pop()
    }
}

/// A recursive descent, with a method for each level of precedence.
struct Parser<'a> {
    rest: &'a str,
    steps: Vec<Step>,
}

impl<'a> Parser<'a> {
    /// Skips spaces, and takes the symbol if it is next.
    fn eat(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn expect(&mut self, symbol: char) -> Result<(), String> {
        if self.eat(symbol) {
            Ok(())
        } else {
            Err(format!("expected {symbol}"))
        }
    }

    /// Takes a number or a name. A minus inside it belongs to it, as in `page-faults`.
    fn word(&mut self) -> &'a str {
        let is_separator = |c: char| !c.is_alphanumeric() && !"_.-:".contains(c);
        let end = self.rest.find(is_separator).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        word
    }

    fn formula(&mut self) -> Result<(), String> {
        self.sum(0)?;
        if !self.rest.is_empty() {
            return Err("expected an operator".into());
        }
        Ok(())
    }

    fn sum(&mut self, depth: usize) -> Result<(), String> {
        self.product(depth)?;
        loop {
            let operator = if self.eat('+') {
                Operator::Add
            } else if self.eat('-') {
                Operator::Subtract
            } else {
                return Ok(());
            };
            self.product(depth)?;
            self.steps.push(Step::Operator(operator));
        }
    }

    fn product(&mut self, depth: usize) -> Result<(), String> {
        self.operand(depth)?;
        loop {
            let operator = if self.eat('*') {
                Operator::Multiply
            } else if self.eat('/') {
                Operator::Divide
            } else {
                return Ok(());
            };
            self.operand(depth)?;
            self.steps.push(Step::Operator(operator));
        }
    }

    fn operand(&mut self, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("nested more than {MAX_DEPTH} deep"));
        }
        if self.eat('(') {
            self.sum(depth + 1)?;
            return self.expect(')');
        }
        if self.eat('-') {
            self.steps.push(Step::Number(0.0));
            self.operand(depth + 1)?;
            self.steps.push(Step::Operator(Operator::Subtract));
            return Ok(());
        }
        let word = self.word();
        if word.is_empty() {
            return Err("expected a number, an event or (".into());
        }
        if word.eq_ignore_ascii_case("min") && self.eat('(') {
            return self.arguments(Operator::Min, depth + 1);
        }
        if word.eq_ignore_ascii_case("max") && self.eat('(') {
            return self.arguments(Operator::Max, depth + 1);
        }
        self.steps.push(match word.parse::<f64>() {
            Ok(number) if number.is_finite() => Step::Number(number),
            _ => Step::Input(word.to_owned()),
        });
        Ok(())
    }

    /// The two arguments of a function, after its opening parenthesis.
    fn arguments(&mut self, function: Operator, depth: usize) -> Result<(), String> {
        self.sum(depth)?;
        self.expect(',')?;
        self.sum(depth)?;
        self.expect(')')?;
        self.steps.push(Step::Operator(function));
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
        if let Err(reason) = parser.formula() {
            let parsed = &text[..text.len() - parser.rest.len()];
            let position = parsed.chars().count() + 1;
            return Err(format!(
                "formula {text:?}: {reason} at character {position}"
            ));
        }
        Ok(Self(parser.steps))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Option<f64> {
        let input = |name: &str| match name {
            "page-faults" => Some(6.0),
            "a.b" => Some(2.0),
            "zero" => Some(0.0),
            _ => None,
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
