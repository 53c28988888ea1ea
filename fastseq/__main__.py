from fastseq.cli import main

raise SystemExit(main())
