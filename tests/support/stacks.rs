//! Folded stacks, and the paths that `fixtures/paths.c` is known to take.

/// The options with which `paths.c` is built.
pub const WITHOUT_FRAME_POINTERS: &str = "-O2 -fomit-frame-pointer -fno-builtin -pthread";
pub const TRUNCATED: &str = "[truncated]";

#[derive(Clone, Debug)]
pub struct Stack {
    /// The root first.
    pub frames: Vec<String>,
    pub weight: f64,
}

impl Stack {
    pub fn has(&self, function: &str) -> bool {
        self.frames.iter().any(|frame| frame == function)
    }

    pub fn calls(&self, caller: &str, callee: &str) -> bool {
        self.frames.windows(2).any(|pair| pair == [caller, callee])
    }

    pub fn is_whole(&self) -> bool {
        self.frames[0] != TRUNCATED
    }

    /// The frames of `paths.c`'s own functions.
    pub fn own_frames(&self) -> Vec<&str> {
        let frames = self.frames.iter().map(String::as_str);
        frames
            .filter(|name| *name == "main" || name.starts_with("by_") || name.starts_with("in_"))
            .filter(|name| !["in_gate_area", "in_lock_functions"].contains(name))
            .collect()
    }
}

#[derive(Clone, Debug)]
pub struct Stacks(pub Vec<Stack>);

impl Stacks {
    pub fn parse(folded: &str) -> Self {
        let stack = |line: &str| {
            let (frames, weight) = line.rsplit_once(' ').unwrap();
            Stack {
                frames: frames.split(';').map(String::from).collect(),
                weight: weight.parse().unwrap(),
            }
        };
        Self(folded.lines().map(stack).collect())
    }

    pub fn with(&self, function: &str) -> Self {
        let stacks = self.0.iter().filter(|stack| stack.has(function));
        Self(stacks.cloned().collect())
    }

    pub fn weight(&self) -> f64 {
        self.0.iter().map(|stack| stack.weight).sum()
    }

    /// It is not a number if there are no stacks, and so fails any comparison.
    pub fn share(&self, holds: impl Fn(&Stack) -> bool) -> f64 {
        let matching = self.0.iter().filter(|stack| holds(stack));
        matching.map(|stack| stack.weight).sum::<f64>() / self.weight()
    }

    /// Nearly all stacks with a path's last function are that path, and none has a caller that is not on it.
    #[track_caller]
    pub fn assert_path(&self, path: &[&str]) {
        let stacks = self.with(path[path.len() - 1]);
        for stack in &stacks.0 {
            let own = stack.own_frames();
            let is_true = if stack.is_whole() {
                own == path
            } else {
                path.ends_with(&own)
            };
            assert!(is_true, "{stack:?} is not {path:?}");
        }
        let whole = stacks.share(Stack::is_whole);
        assert!(whole >= 0.97, "{whole} of {path:?} are whole: {stacks:?}");
    }

    /// Whether each path of `paths all` has enough samples to be judged.
    pub fn has_all_paths(&self) -> bool {
        let paths = all_paths();
        let mut leaves = paths.iter().map(|path| path[path.len() - 1]);
        leaves.all(|leaf| self.with(leaf).weight() >= 35.0)
    }

    #[track_caller]
    pub fn assert_all_paths(&self) {
        for path in all_paths() {
            self.assert_path(&path);
        }
        let whole = self.share(Stack::is_whole);
        assert!(whole >= 0.97, "{whole} are whole: {self:?}");
    }
}

pub fn recursion_path() -> Vec<&'static str> {
    [&["main"][..], &["by_recursion"; 90], &["in_recursion"]].concat()
}

fn all_paths() -> Vec<Vec<&'static str>> {
    vec![
        vec!["main", "by_qsort", "by_compare", "in_qsort"],
        vec!["main", "by_raise", "by_handler", "in_signal"],
        recursion_path(),
        vec!["main", "by_realigning", "in_realigned"],
        vec!["main", "by_expression", "in_expression"],
        vec!["main", "by_vdso"],
        vec!["main", "by_plt"],
        vec!["by_thread", "in_thread"],
    ]
}
