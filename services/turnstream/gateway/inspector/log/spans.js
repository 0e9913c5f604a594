// From the events of one run to the spans of its time: queueing, model, tools, waits, retries and summaries.

const WAITS = { question: "Question", agent: "Sub-agent", client: "Client", result: "Job" };

/** Each has a `kind`, a `label`, a `depth`, the `seq` and time that it is `from`, and once it has ended a time `to`. */
export function spansOf(events) {
  const spans = [];
  const open = new Map();
  for (const event of events) {
    const begin = (key, kind, label, parentKey) => {
      const parent = open.get(parentKey);
      const span = { kind, label, depth: parent ? parent.depth + 1 : 0, seq: event.seq, from: event.time, inner: [] };
      (parent?.inner ?? spans).push(span);
      open.set(key, span);
    };
    const end = (key, hasFailed = false) => {
      if (open.has(key)) Object.assign(open.get(key), { to: event.time, hasFailed });
      open.delete(key);
    };
    const { message, toolCallId } = event;
    switch (event.type) {
      case "input_accepted":
        if (event.queue) begin(message.inputId, "queue", event.queue === "steer" ? "Steer queued" : "Follow-up queued");
        else begin("worker", "queue", "Queued");
        break;
      case "run_retried":
        begin("worker", "queue", "Queued");
        break;
      case "run_suspended":
        begin("worker", "wait", `Guest ${event.agent}`);
        break;
      case "agent_start":
      case "run_resumed":
        end("worker");
        end("retry");
        break;
      case "message_start":
        if (message.role === "assistant") begin("model", "model", message.model);
        else end(message.inputId);
        break;
      case "message_end":
        if (message.role !== "assistant") break;
        if (open.has("model")) open.get("model").label = message.model; // A fallback may have answered.
        end("model", message.stopReason === "error");
        break;
      case "tool_execution_start":
        begin(`call/${toolCallId}`, "tool", event.toolName, `call/${event.parentToolCallId}`);
        break;
      case "tool_execution_end":
        end(`call/${toolCallId}`, event.isError);
        break;
      case "approval_requested":
        begin(event.approvalId, "wait", "Approval", `call/${toolCallId}`);
        break;
      case "wait_started":
        begin(event.waitId, "wait", WAITS[event.kind] ?? event.kind, `call/${toolCallId}`);
        break;
      case "approval_resolved":
      case "wait_ended":
        end(event.approvalId ?? event.waitId);
        break;
      case "auto_retry_start":
        begin("retry", "retry", `Retry ${event.attempt}`);
        break;
      case "compaction_start":
        begin("summary", "summary", "Summary");
        break;
      case "compaction_end":
        end("summary", !event.result);
        break;
      case "input_finished":
        for (const inputId of event.inputIds) end(inputId);
        break;
      case "agent_settled":
        for (const key of open.keys()) end(key);
    }
  }
  return spans.flatMap(withInner);
}

const withInner = (span) => [span, ...span.inner.flatMap(withInner)];
