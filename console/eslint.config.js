import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  js.configs.recommended,
  ...typescript.configs.recommended,
  { files: ["build.js"], languageOptions: { globals: { process: "readonly" } } },
  {
    rules: {
      "no-restricted-syntax": [
        "error",
        {
          selector: ":matches(Identifier, JSXIdentifier)[name=/(inner|outer|Adjacent)HTML$/i]",
          message: "Guests choose much of the console's text, so none of it may be parsed as HTML.",
        },
      ],
    },
  },
];
