// Reads a JSON list of documents, and prints the official parser's errors and warnings for each.
import { readFileSync } from "node:fs";
import { DiagnosticSeverity, Parser } from "@asyncapi/parser";

const reports = [];
for (const document of JSON.parse(readFileSync(0, "utf8"))) {
  const findings = await new Parser().validate(JSON.stringify(document));
  const faults = findings.filter((finding) => finding.severity <= DiagnosticSeverity.Warning);
  reports.push(faults.map((fault) => `${fault.path.join("/")}: ${fault.message}`));
}
console.log(JSON.stringify(reports));
