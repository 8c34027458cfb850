//! Gives the cases of a run their turns, and says what the budget leaves out.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::budget::plan::{Costs, Job, Plan, Standing};
use super::budget::{Budget, estimate};
use super::incumbent::{Incumbent, Source};
use super::session::{Searching, Session};
use crate::base::console;
use crate::base::machine::clock::{self, OutOfTime};
use crate::problem::variant::Variant;
use crate::target::case::Case;
use crate::target::finding::Finding;

/// The kernels that the forecast names.
const MOST_NAMED: usize = 8;

/// A case, with all that the run knows of it.
pub struct Task<'a> {
    pub case: &'a Case<'a>,
    /// The default first.
    pub candidates: Vec<Variant>,
    pub incumbent: Option<Incumbent>,
    /// The database's result from before this run.
    pub earlier: Option<Finding<'a>>,
    pub state: State<'a>,
}

pub enum State<'a> {
    /// The time did not reach it, or ran out within it.
    Waiting,
    /// Every candidate failed.
    Failed,
    Timed(Finding<'a>),
    /// The database had all that was needed.
    Recalled(Finding<'a>),
}

impl<'a> Task<'a> {
    /// This run's result.
    pub fn finding(&self) -> Option<&Finding<'a>> {
        match &self.state {
            State::Timed(finding) | State::Recalled(finding) => Some(finding),
            _ => None,
        }
    }

    /// This run's result, or else the earlier one that the lock file has.
    pub fn result(&self) -> Option<&Finding<'a>> {
        let is_locked = |earlier: &&Finding| self.is_incumbent(earlier.variant);
        match self.state {
            State::Waiting => self.earlier.as_ref().filter(is_locked),
            _ => self.finding(),
        }
    }

    pub fn is_incumbent(&self, variant: Variant) -> bool {
        self.incumbent.is_some_and(|incumbent| incumbent.variant == variant)
    }

    /// Whether the lock file had no entry for the case when the run began, and could have one.
    pub fn lacks_entry(&self) -> bool {
        self.case.has_variants() && self.incumbent.is_none_or(|it| it.source == Source::Neighbour)
    }

    fn standing(&self, searching: Searching) -> Standing {
        // A shard writes no entries.
        let is_shard = searching.shard.is_some();
        match &self.earlier {
            _ if !self.case.has_variants() => Standing::Searched,
            Some(earlier) if is_shard || !self.lacks_entry() => match earlier.is_busy() {
                true => Standing::Disturbed,
                false if is_shard || self.is_incumbent(earlier.variant) => Standing::Searched,
                false => Standing::Locked,
            },
            _ if self.lacks_entry() => Standing::Untuned,
            _ => Standing::Locked,
        }
    }

    fn run(
        &mut self,
        session: &mut Session<'a, '_>,
        searching: Searching,
        allowance: Duration,
    ) -> Result<()> {
        let (incumbent, spent) = (self.incumbent.map(|it| it.variant), session.spent());
        self.state =
            match session.tune(self.case, &self.candidates, incumbent, searching, allowance)? {
                None => State::Failed,
                Some(finding) if session.spent() == spent => State::Recalled(finding),
                Some(finding) => State::Timed(finding),
            };
        Ok(())
    }
}

/// Runs every task, whatever that takes. Only samples count against the budget.
pub fn run_all<'a>(
    session: &mut Session<'a, '_>,
    tasks: &mut [Task<'a>],
    budget: &Budget,
    searching: Searching,
) -> Result<()> {
    tasks.iter_mut().enumerate().try_for_each(|(index, task)| {
        let allowance = budget.allowance(index, session.spent());
        task.run(session, searching, allowance)
    })
}

/// Runs the tasks that matter most, until the clock reads `end`. Without a deadline, the others
/// then get the shortest search.
pub fn run_until<'a>(
    session: &mut Session<'a, '_>,
    tasks: &mut [Task<'a>],
    budget: &Budget,
    searching: Searching,
    end: Duration,
    has_deadline: bool,
) -> Result<()> {
    let mut plan = Plan::new(jobs(session, tasks, budget, searching));
    let left = || end.saturating_sub(clock::now());
    if has_deadline {
        session.aside(|| forecast(&plan, tasks, left()));
    }
    let overdue =
        |plan: &mut Plan| Some((plan.next_overdue().filter(|_| !has_deadline)?, Duration::ZERO));
    while let Some((index, allowance)) = plan.next(left()).or_else(|| overdue(&mut plan)) {
        match tasks[index].run(session, searching, allowance) {
            Err(error) if error.is::<OutOfTime>() => break,
            done => done?,
        }
        let call = tasks[index].finding().map_or(0.0, |finding| finding.time.median / 1e6);
        plan.learn(index, Costs { call, ..session.last_costs() });
    }
    Ok(())
}

fn jobs(session: &Session, tasks: &[Task], budget: &Budget, searching: Searching) -> Vec<Job> {
    let (mut weights, mut tiles, mut jobs) = (0, BTreeMap::new(), Vec::new());
    for (index, task @ Task { case, .. }) in tasks.iter().enumerate() {
        if !case.shares_weights_with(tasks[weights].case) {
            weights = index;
        }
        jobs.push(Job {
            standing: task.standing(searching),
            importance: budget.importance[index],
            share: budget.shares[index],
            weights,
            tiles: *tiles.entry((case.kernel.fingerprint(), &task.candidates)).or_insert(index),
            estimate: estimate::costs(case, session.weight_mib(), session.toolchain()),
        });
    }
    jobs
}

fn forecast(plan: &Plan, tasks: &[Task], left: Duration) {
    let missed = plan.shortfall(left);
    if missed.is_empty() {
        return;
    }
    let need = humantime::format_duration(Duration::from_secs(plan.need().as_secs() + 1));
    console::note(format_args!(
        "note: about {} of {} cases will not fit the budget, since all need about {need}. \
         These are likely to wait for the next run:",
        missed.len(),
        tasks.len()
    ));
    let mut kernels: Vec<(String, Vec<&Case>)> = Vec::new();
    for case in missed.into_iter().map(|index| tasks[index].case) {
        let title = format!("{} {}", case.kernel.title(), case.kernel.activations().name());
        match kernels.iter_mut().find(|(known, _)| *known == title) {
            Some((_, cases)) => cases.push(case),
            None => kernels.push((title, vec![case])),
        }
    }
    for (title, cases) in kernels.iter().take(MOST_NAMED) {
        let more =
            if cases.len() > 1 { format!(" and {} more", cases.len() - 1) } else { String::new() };
        console::note(format_args!("  {title}: {}{more}", cases[0].size));
    }
    if kernels.len() > MOST_NAMED {
        console::note(format_args!("  and cases of {} other kernels", kernels.len() - MOST_NAMED));
    }
}
