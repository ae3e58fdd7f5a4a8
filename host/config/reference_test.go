package config

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the generated tables in docs/")

var sectionTitles = map[string]string{
	"Common": "Both roles", "Node": "Nodes", "ControlPlane": "Servers", "Egress": "Egress",
	"Attachment": "Attached mode", "Datastore": "Datastore", "Snapshots": "Snapshots",
}

func keyTables() string {
	var out strings.Builder
	escape, section := strings.NewReplacer("<", "&lt;", "*", `\*`, "|", `\|`).Replace, ""
	for _, k := range keys {
		if k.section != section {
			section = k.section
			fmt.Fprintf(&out, "\n### %s\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n", sectionTitles[section])
		}
		name, fallback, help := "`"+k.name+"`", escape(k.shown), escape(k.help)+"."
		if k.short != "" {
			name += ", `-" + k.short + "`"
		}
		if k.fallback != "" {
			fallback = "`" + k.fallback + "`"
		}
		if k.oneOf != nil {
			help += " Takes `" + strings.Join(k.oneOf, "`, `") + "`."
		}
		if k.forAgent && section != "Common" && section != "Node" {
			help += " Agents take it too."
		}
		if k.secret {
			help += " Secret."
		}
		fmt.Fprintf(&out, "| %s | %s | %s | %s |\n", name, k.typeName(), fallback, help)
	}
	return out.String()
}

func lackingTables() string {
	refused := "\nThese are errors, since ignoring them would weaken security or lose data. Set to `false`, they get only the warning.\n\n| Key | If it were ignored | Instead |\n|---|---|---|\n"
	ignored := "\nThese get one warning and have no effect.\n\n| Key | Instead |\n|---|---|\n"
	var plain []string
	for _, name := range slices.Sorted(maps.Keys(lacking)) {
		switch lack := lacking[name]; {
		case lack.harm != "":
			refused += fmt.Sprintf("| `%s` | %s | %s |\n", name, lack.harm, lack.instead)
		case lack.instead != "":
			ignored += fmt.Sprintf("| `%s` | %s |\n", name, lack.instead)
		default:
			plain = append(plain, "`"+name+"`")
		}
	}
	return refused + ignored + "| " + strings.Join(plain, ", ") + " | remove the key |\n"
}

var generated = regexp.MustCompile(`(?s)(<!-- generated[^\n]*\n).*(\n<!-- end of generated -->)`)

func TestReferenceMatchesTheCode(t *testing.T) {
	for path, tables := range map[string]string{"../../docs/configuration.md": keyTables(), "../../docs/k3s.md": lackingTables()} {
		page, err := os.ReadFile(path)
		at := generated.FindSubmatchIndex(page)
		if at == nil {
			t.Fatalf("%s: %v", path, cmp.Or(err, fmt.Errorf("nothing matches %s", generated)))
		}
		want := string(page[:at[3]]) + tables + string(page[at[4]:])
		if *update {
			write(t, path, want)
		} else if string(page) != want {
			t.Errorf("%s is stale; run go generate ./host/config", path)
		}
	}
}
