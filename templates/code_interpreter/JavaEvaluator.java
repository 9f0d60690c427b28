import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Map;
import java.util.stream.Collectors;
import jdk.jshell.EvalException;
import jdk.jshell.JShell;
import jdk.jshell.Snippet;
import jdk.jshell.SnippetEvent;

/** Evaluates Java cells with JShell. bridge.py describes the lines that it reads and writes. */
public class JavaEvaluator {
    static PrintStream events;

    public static void main(String[] arguments) throws Exception {
        System.getenv().forEach(System::setProperty);
        events = new PrintStream(new FileOutputStream(arguments[0]), true);
        var cells = new BufferedReader(new InputStreamReader(System.in));
        System.setOut(stream("stdout"));
        System.setErr(stream("stderr"));
        var shell = JShell.builder().executionEngine("local").build();
        sun.misc.Signal.handle(new sun.misc.Signal("INT"), signal -> shell.stop());
        for (var name : new String[] {"java.util", "java.io", "java.math", "java.util.stream"}) {
            shell.eval("import " + name + ".*;");
        }
        emit("done");
        for (String line; (line = cells.readLine()) != null; emit("done")) {
            var cell = decode(line);
            if (cell.startsWith("%variable ")) {
                for (var each : cell.split("\n")) assign(each.split(" ", -1));
            } else {
                evaluate(shell, cell);
            }
        }
        System.exit(0);
    }

    static String decode(String text) {
        return new String(Base64.getDecoder().decode(text), StandardCharsets.UTF_8);
    }

    /** A variable is a system property, as at E2B, and is also put where getenv looks. */
    @SuppressWarnings("unchecked")
    static void assign(String[] words) throws ReflectiveOperationException {
        var backing = System.getenv().getClass().getDeclaredField("m");
        backing.setAccessible(true);
        var environment = (Map<String, String>) backing.get(System.getenv());
        var name = decode(words[1]);
        if (words.length == 2) {
            environment.remove(name);
            System.clearProperty(name);
        } else {
            environment.put(name, decode(words[2]));
            System.setProperty(name, decode(words[2]));
        }
    }

    static void evaluate(JShell shell, String rest) {
        String value = null;
        while (!rest.isBlank()) {
            var next = shell.sourceCodeAnalysis().analyzeCompletion(rest);
            boolean whole = next.completeness().isComplete();
            for (SnippetEvent event : shell.eval(whole ? next.source() : rest)) {
                if (event.causeSnippet() != null) continue;
                if (event.exception() != null) {
                    var error = event.exception();
                    var name = error instanceof EvalException thrown
                        ? thrown.getExceptionClassName() : error.getClass().getSimpleName();
                    emit("error", name, String.valueOf(error.getMessage()), name + ": " + error.getMessage());
                    return;
                }
                if (event.status() == Snippet.Status.REJECTED) {
                    var message = shell.diagnostics(event.snippet())
                        .map(each -> each.getMessage(null)).collect(Collectors.joining("\n"));
                    emit("error", "CompilationException", message, event.snippet().source() + "\n" + message);
                    return;
                }
                var kind = event.snippet().subKind();
                boolean shown = kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND
                    || kind == Snippet.SubKind.VAR_VALUE_SUBKIND;
                value = shown ? event.value() : null;
            }
            rest = whole ? next.remaining() : "";
        }
        if (value != null && !value.equals("null")) emit("result", value);
    }

    static PrintStream stream(String name) {
        var sink = new OutputStream() {
            public void write(int single) {
                write(new byte[] {(byte) single}, 0, 1);
            }

            public void write(byte[] bytes, int start, int length) {
                emit(name, new String(bytes, start, length, StandardCharsets.UTF_8));
            }
        };
        return new PrintStream(sink, true, StandardCharsets.UTF_8) {
            // In two writes, as E2B's kernel does.
            public void println(String text) {
                print(text);
                print("\n");
            }
        };
    }

    static synchronized void emit(String kind, String... fields) {
        var line = new StringBuilder(kind);
        for (var field : fields) {
            line.append(' ').append(Base64.getEncoder().encodeToString(field.getBytes(StandardCharsets.UTF_8)));
        }
        events.println(line);
    }
}
