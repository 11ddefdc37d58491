from hf_quzo.cli import main

raise SystemExit(main())
