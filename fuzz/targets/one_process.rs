//! The tasks of the targets that walk stacks.

use std::sync::Arc;

use pmuscope::config::Session;
use pmuscope::host::Tree;
use pmuscope::model::{Mapping, Pid};
use pmuscope::tasks::{TaskMemory, Tasks};

/// They know one process, with these mappings, and never read procfs.
pub fn tasks(pid: Pid, mappings: &[Mapping]) -> Tasks {
    let memory = TaskMemory {
        processes: 1 << 20,
        tables: 1 << 20,
    };
    let tree = Arc::new(Tree::of_recording());
    let mut tasks = Tasks::new(None, tree, &Session::default(), memory);
    tasks.follow_mappings();
    for mapping in mappings {
        tasks.map(pid, mapping.clone());
    }
    tasks
}
