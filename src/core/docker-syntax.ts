// The package says that it needs a later Node.js than it does, which would make each install warn. So
// the build bundles it into this file.
export {
  chompHeredocContent,
  type DockerfileHeredoc,
  type DockerfileInstruction,
  PatternMatcher,
  parseDockerfileAst,
  parseHeredoc,
  ShellLex,
} from "@e2b/dockerfile-utils";
