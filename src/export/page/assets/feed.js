// Asks the agent for what the view needs, again and again. An answer to an earlier view is never kept.

const POLL_SECONDS = 5;
const TIMEOUT_SECONDS = 10;

// An answer in which the agent says why it has nothing, as opposed to no answer.
class Refusal extends Error {}

async function fetchJson(path, query, signal) {
  // This base leaves out a name and a password in the page's address, which fetch refuses.
  const url = new URL(`${path}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.any([signal, AbortSignal.timeout(1000 * TIMEOUT_SECONDS)]) });
  if (response.ok) {
    return response.json();
  }
  const cause = (await response.text()).trim();
  throw [400, 404, 507].includes(response.status) ? new Refusal(cause) : new Error(`${response.status}, ${cause}`);
}

function profileRoute(session) {
  return `profiles/${encodeURIComponent(session.name)}`;
}

// The one that the view names, or else the first with a profile, or else the first.
function chosenSession({ sessions }, view) {
  if (view.session) {
    return sessions.find((session) => session.name === view.session);
  }
  const withProfile = sessions.filter((session) => session.has_profile);
  return withProfile.find((session) => session.name === "cpu") ?? withProfile[0] ?? sessions[0];
}

class Feed {
  // What is known of the present view, and of no other: the two routes' answers, and a profile or why there is none.
  answers = null;
  // Why the agent has refused the view.
  refusal = null;
  // Why the last attempt got no answer.
  failure = null;
  // When an attempt last succeeded, by the browser's clock.
  answeredAt = null;

  #question = null;
  #attempt = new AbortController();
  #timer = null;

  constructor(onChange) {
    this.onChange = onChange;
  }

  // Asks anew if the view needs other answers.
  follow(view) {
    const question = JSON.stringify(pick(view, ["session", ...PROFILE_KEYS]));
    if (question !== this.#question) {
      this.#question = question;
      this.answers = null;
      this.refusal = null;
      this.poll();
    }
  }

  async poll() {
    clearTimeout(this.#timer);
    this.#attempt.abort();
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    const outcome = await this.#ask(currentView(), signal).catch((error) => error);
    if (signal.aborted) {
      return;
    }
    if (outcome instanceof Error && !(outcome instanceof Refusal)) {
      this.failure = outcome.name === "TimeoutError" ? `nothing came within ${TIMEOUT_SECONDS} s` : outcome.message;
    } else {
      this.answers = outcome instanceof Refusal ? null : outcome;
      this.refusal = outcome instanceof Refusal ? outcome.message : null;
      this.failure = null;
      this.answeredAt = Date.now();
    }
    // A hidden page asks for nothing, and asks at once when it is shown again.
    this.#timer = setTimeout(() => document.hidden || this.poll(), 1000 * POLL_SECONDS);
    this.onChange();
  }

  async #ask(view, signal) {
    const [status, overview] = await Promise.all([
      fetchJson("status.json", pick(view, ["cgroup"]), signal),
      fetchJson("overview.json", pick(view, ["cgroup", ...SPAN_KEYS]), signal),
    ]);
    const session = chosenSession(overview, view);
    const answers = { status, overview, session, profile: null, noProfile: null };
    if (!session?.has_profile) {
      return answers;
    }
    // A large profile is read again only when its runs have changed.
    const { profile, session: before } = this.answers ?? {};
    const hasSameRuns = session.span && JSON.stringify(session.span) === JSON.stringify(before?.span);
    if (profile && hasSameRuns && Math.abs(profile.shown.span.until - session.span.until) < 0.1) {
      return { ...answers, profile };
    }
    try {
      const stacks = await fetchJson(profileRoute(session), { ...pick(view, PROFILE_KEYS), format: "stacks" }, signal);
      return { ...answers, profile: readProfile(stacks) };
    } catch (error) {
      if (error instanceof Refusal) {
        return { ...answers, noProfile: error.message };
      }
      throw error;
    }
  }
}
